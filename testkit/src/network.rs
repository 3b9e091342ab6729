use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, Ready, ready};
use http::Uri;
use hyper_util::client::legacy::connect::dns::Name;
use tower::Service;

use crate::{Dialer, DialerIo, Gauge, Upstream};

/// What a dial to an address meets.
#[derive(Clone, Debug)]
pub enum Host {
    /// It connects.
    Up(Upstream),
    /// It is refused.
    Refusing,
    /// It never ends.
    Dropping,
}

/// Made-up addresses in memory: a connector that dials them, and a resolver that names them.
#[derive(Clone, Debug, Default)]
pub struct Network {
    state: Arc<Mutex<State>>,
    sockets: Gauge,
}

#[derive(Debug, Default)]
struct State {
    hosts: HashMap<SocketAddr, Host>,
    answer: Vec<SocketAddr>,
}

impl Network {
    /// Host `index` is the upstream of that index, and every name resolves to all of them.
    pub fn of(upstreams: &[Upstream]) -> Self {
        let network = Self::default();
        upstreams
            .iter()
            .enumerate()
            .for_each(|(index, it)| network.set(index, Host::Up(it.clone())));
        network.answer(0..upstreams.len());
        network
    }

    /// The address of host `index`, in the range for documentation.
    pub fn address(index: usize) -> SocketAddr {
        ([192, 0, 2, 1], 1000 + index as u16).into()
    }

    /// Changes what later dials to host `index` meet. One that was never set refuses.
    pub fn set(&self, index: usize, host: Host) {
        self.state.lock().unwrap().hosts.insert(Self::address(index), host);
    }

    /// Changes the hosts that lookups find. With none, they fail.
    pub fn answer(&self, hosts: impl IntoIterator<Item = usize>) {
        self.state.lock().unwrap().answer = hosts.into_iter().map(Self::address).collect();
    }

    /// Its resolver.
    pub fn resolver(&self) -> NetworkResolver {
        NetworkResolver(self.clone())
    }

    /// Dialling and open sockets.
    pub fn sockets(&self) -> &Gauge {
        &self.sockets
    }
}

impl Service<Uri> for Network {
    type Response = DialerIo;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<DialerIo>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// A URI with a name goes to host 0.
    fn call(&mut self, uri: Uri) -> Self::Future {
        let address = uri.authority().and_then(|it| it.as_str().parse().ok());
        let host =
            self.state.lock().unwrap().hosts.get(&address.unwrap_or(Self::address(0))).cloned();
        if let Some(Host::Up(upstream)) = &host {
            return Dialer::new(upstream).counted_by(&self.sockets).call(uri);
        }
        let counted = self.sockets.enter();
        Box::pin(async move {
            let _counted = counted;
            tokio::task::yield_now().await;
            match host {
                Some(Host::Dropping) => std::future::pending().await,
                _ => Err(io::ErrorKind::ConnectionRefused.into()),
            }
        })
    }
}

/// The resolver of a [`Network`].
#[derive(Clone, Debug)]
pub struct NetworkResolver(Network);

impl Service<Name> for NetworkResolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Name) -> Self::Future {
        let answer = Some(self.0.state.lock().unwrap().answer.clone()).filter(|it| !it.is_empty());
        ready(answer.map(Vec::into_iter).ok_or_else(|| io::Error::other("no such host")))
    }
}
