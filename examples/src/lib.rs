//! Compiles the code in the README and the manual as doctests. The programs are under `bin`.

#![cfg_attr(doctest, doc = include_str!("../../README.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/deadline.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/limit.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/metrics.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/retry.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/transports.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/breaker.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/guide.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/pool.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/rate.md"))]
#![cfg_attr(doctest, doc = include_str!("../../docs/recipes.md"))]
