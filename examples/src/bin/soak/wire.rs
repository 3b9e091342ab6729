//! A connection that is reset, or goes silent, at a random byte.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fastrand::Rng;
use testkit::Io;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

pub(crate) struct FaultyWire {
    io: Box<dyn Io>,
    /// Bytes in either direction until the fault.
    left: usize,
    silence: Duration,
    silent: Option<Pin<Box<Sleep>>>,
}

impl FaultyWire {
    pub(crate) fn new(io: Box<dyn Io>, mut rng: Rng) -> Self {
        let most = if rng.u8(..8) == 0 { 3000 } else { 4 << 20 };
        let silence = Duration::from_millis(if rng.u8(..8) == 0 { 400 } else { 0 });
        Self { io, left: rng.usize(..most), silence, silent: None }
    }

    fn poll_fault(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.left > 0 {
            return Poll::Ready(Ok(()));
        }
        let silence = self.silence;
        ready!(
            self.silent
                .get_or_insert_with(|| Box::pin(tokio::time::sleep(silence)))
                .as_mut()
                .poll(cx)
        );
        Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()))
    }
}

impl AsyncRead for FaultyWire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_fault(cx))?;
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        let kept = (buf.filled().len() - before).min(self.left);
        buf.set_filled(before + kept);
        self.left -= kept;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for FaultyWire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_fault(cx))?;
        let allowed = &buf[..buf.len().min(self.left)];
        let written = ready!(Pin::new(&mut self.io).poll_write(cx, allowed))?;
        self.left -= written;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
