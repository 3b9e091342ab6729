//! The layers that a client has beside ours: the user's, redirects and decompression.

use std::sync::Arc;

use http::{Request, Response};
use tower::util::BoxCloneSyncService;
use tower_layer::Layer;
use tower_outbound_core::kit::PolicyService;
use tower_outbound_core::{Error, HttpService, RequestBody, ResponseBody};
use tower_outbound_pool::{Pool, Transport};

use crate::either::Either;
use crate::{Outbound, OutboundLayer};

/// What a layer that is given to a [`ClientBuilder`](crate::ClientBuilder) wraps.
pub type BoxService = BoxCloneSyncService<Request<RequestBody>, Response<ResponseBody>, Error>;

pub(crate) type Stack = Either<Outbound<Transport>, BoxService>;

type Wrap = Arc<dyn Fn(BoxService) -> BoxService + Send + Sync>;

/// Gives `service` our body and error types. It also sees every request that `service` sends, so
/// that a call which went out twice is not reported as never sent.
pub(crate) fn erase(service: impl HttpService + Sync) -> BoxService {
    BoxService::new(PolicyService::new(Arc::new(()), service))
}

/// The first is outermost.
#[derive(Clone, Default)]
pub(crate) struct Layers(Vec<Wrap>);

impl Layers {
    pub(crate) fn push(
        &mut self,
        layer: impl Layer<BoxService, Service: HttpService + Sync> + Send + Sync + 'static,
    ) {
        self.0.push(Arc::new(move |inner| erase(layer.layer(inner))));
    }

    fn around(&self, inner: BoxService) -> BoxService {
        self.0.iter().rev().fold(inner, |inner, wrap| wrap(inner))
    }
}

#[derive(Clone, Default)]
pub(crate) struct Extras {
    pub(crate) per_call: Layers,
    /// Below the deadline and above the retries.
    pub(crate) between: Layers,
    pub(crate) per_attempt: Layers,
}

/// What lies below all layers.
pub(crate) enum Bottom {
    Pool(Pool),
    Service(BoxService),
}

impl Extras {
    pub(crate) fn stack(&self, layers: &OutboundLayer, bottom: &Bottom) -> Stack {
        let bottom = match bottom {
            Bottom::Pool(pool)
                if [&self.per_call, &self.between, &self.per_attempt]
                    .iter()
                    .all(|it| it.0.is_empty()) =>
            {
                return Either::Usual(layers.layer(pool.transport().clone()));
            }
            Bottom::Pool(pool) => BoxService::new(pool.clone()),
            Bottom::Service(service) => service.clone(),
        };
        let ours = layers
            .stack(self.per_attempt.around(bottom), |it| self.between.around(BoxService::new(it)));
        Either::Extended(self.per_call.around(BoxService::new(ours)))
    }
}
