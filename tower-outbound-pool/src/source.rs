//! Where a route's addresses come from.

use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, StreamExt};
use hyper_util::client::legacy::connect::dns::Name;
use tokio::sync::{Mutex, watch};
use tower_outbound_core::{BoxError, internal};
use tower_service::Service;

type Answer = Result<Vec<SocketAddr>, BoxError>;

#[derive(Clone)]
pub(crate) enum Source {
    Resolver(Arc<dyn Fn(Name) -> BoxFuture<'static, Answer> + Send + Sync>),
    Discovery(Arc<Discovery>),
}

/// A user's stream of address lists.
pub(crate) struct Discovery {
    /// Locked by the task that reads it. Another takes over if that task's runtime goes away.
    stream: Arc<Mutex<BoxStream<'static, Vec<SocketAddr>>>>,
    latest: watch::Sender<Option<Vec<SocketAddr>>>,
    /// The task ends when this is dropped.
    receiver: watch::Receiver<Option<Vec<SocketAddr>>>,
}

impl Source {
    pub(crate) fn resolver<R>(resolver: R) -> Self
    where
        R: Service<Name, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
        R::Response: Iterator<Item = SocketAddr>,
    {
        Self::Resolver(Arc::new(move |name| {
            let mut resolver = resolver.clone();
            Box::pin(async move {
                poll_fn(|cx| resolver.poll_ready(cx)).await.map_err(Into::into)?;
                Ok(resolver.call(name).await.map_err(Into::into)?.collect())
            })
        }))
    }

    pub(crate) fn discovery(stream: BoxStream<'static, Vec<SocketAddr>>) -> Self {
        let (latest, receiver) = watch::channel(None);
        let stream = Arc::new(Mutex::new(stream.fuse().boxed()));
        Self::Discovery(Arc::new(Discovery { stream, latest, receiver }))
    }

    /// The addresses of `host`. One with no port of its own gets `port`.
    pub(crate) async fn look_up(&self, host: &str, port: u16) -> Answer {
        let addresses = match (self, host.trim_matches(['[', ']']).parse::<IpAddr>()) {
            (Self::Discovery(discovery), _) => discovery.latest().await,
            (Self::Resolver(_), Ok(literal)) => vec![(literal, port).into()],
            (Self::Resolver(resolve), Err(_)) => resolve(host.parse()?).await?,
        };
        with_port(addresses, port).ok_or_else(|| "the host has no address".into())
    }

    /// Follows it, if it announces its changes.
    pub(crate) fn changes(&self) -> Option<Changes> {
        let Self::Discovery(discovery) = self else { return None };
        Some(Changes(internal::Mutex::new(discovery.receiver.clone())))
    }
}

fn with_port(mut addresses: Vec<SocketAddr>, port: u16) -> Option<Vec<SocketAddr>> {
    addresses.iter_mut().filter(|it| it.port() == 0).for_each(|it| it.set_port(port));
    Some(addresses).filter(|it| !it.is_empty())
}

/// One origin's view of a [`Discovery`].
pub(crate) struct Changes(internal::Mutex<watch::Receiver<Option<Vec<SocketAddr>>>>);

impl Changes {
    /// The list, if there is a new one.
    pub(crate) fn next(&self, port: u16) -> Option<Vec<SocketAddr>> {
        let mut receiver = self.0.lock();
        receiver.has_changed().ok().filter(|has_changed| *has_changed)?;
        with_port(receiver.borrow_and_update().clone()?, port)
    }
}

impl Discovery {
    async fn latest(&self) -> Vec<SocketAddr> {
        if let Ok(mut stream) = self.stream.clone().try_lock_owned() {
            let latest = self.latest.clone();
            tokio::spawn(async move {
                let mut lists = (&mut *stream).take_until(Box::pin(latest.closed()));
                while let Some(list) = lists.next().await {
                    latest.send_replace(Some(list));
                }
            });
        }
        let mut receiver = self.receiver.clone();
        let latest = receiver.wait_for(Option::is_some).await;
        latest.ok().and_then(|list| list.clone()).unwrap_or_default()
    }
}
