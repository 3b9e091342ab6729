//! Finding or making the record of a request.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::sync::{Arc, OnceLock};

use castaway::cast;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Version};
use http_body::Body;

use super::{Call, Download, Inherited, Record, Role, Stage, State};
use crate::site::{Site, Sites};
use crate::sync::Mutex;
use crate::time::Moment;
use crate::{CallReport, Delivery, HttpBody, RequestBody};

fn is_grpc(request: &Request<RequestBody>) -> bool {
    const GRPC: &[u8] = b"application/grpc";
    request.method() == Method::POST
        && (request.headers().get(CONTENT_TYPE))
            .and_then(|value| value.as_bytes().trim_ascii_start().get(..GRPC.len()))
            .is_some_and(|prefix| prefix.eq_ignore_ascii_case(GRPC))
}

/// hyper sends some requests without reading their body, whose being unread then proves nothing.
fn must_be_read(request: &Request<RequestBody>) -> bool {
    let is_zero =
        |length: &HeaderValue| length.as_bytes().trim_ascii().iter().all(|it| *it == b'0');
    !matches!(*request.method(), Method::GET | Method::HEAD | Method::CONNECT)
        && request.version() >= Version::HTTP_11
        && request.body().size_hint().upper() != Some(0)
        && !request.headers().get(CONTENT_LENGTH).is_some_and(is_zero)
}

impl Call {
    /// Gives `request` the body type that carries a record.
    #[inline(always)]
    pub fn carrier<B: HttpBody>(request: Request<B>) -> Request<RequestBody> {
        cast!(request, Request<RequestBody>)
            .unwrap_or_else(|request| request.map(RequestBody::wrap))
    }

    /// Gives `request` a record, unless the layer of `role` can share the one that it has. Says
    /// whether it did.
    pub(crate) fn join(request: &mut Request<RequestBody>, role: Role, sites: &Sites) -> bool {
        match request.body().call() {
            None => {
                let inherited = Self::with_current(Self::bequeath);
                Self::open(sites.get(request.uri()), request, role, inherited, false);
            }
            Some(call)
                if call.0.innermost.load(Relaxed) < role as u8
                    && call.0.site.serves(request.uri()) =>
            {
                return false;
            }
            Some(parent) => parent.clone().nest(sites.get(request.uri()), request, role),
        }
        true
    }

    /// Makes a record, and gives it to `request`.
    pub(super) fn open(
        site: Arc<Site>,
        request: &mut Request<RequestBody>,
        role: Role,
        inherited: Option<Box<Inherited>>,
        timed: bool,
    ) {
        let budget = inherited.as_ref().and_then(|inherited| inherited.budget);
        let timed = timed || role <= Role::Deadline || budget.is_some();
        let started = timed.then(Moment::now);
        let has_upload = !request.body().is_end_stream();
        let call = Self(triomphe::Arc::new(Record {
            site,
            grpc: is_grpc(request),
            started,
            inherited,
            rules: OnceLock::new(),
            innermost: AtomicU8::new(role as u8),
            duties: AtomicU8::new(0),
            timed: AtomicBool::new(timed),
            retrying: AtomicBool::new(false),
            expects_sockets: AtomicBool::new(false),
            hedge: AtomicBool::new(false),
            granted: AtomicBool::new(false),
            read_ahead: AtomicU32::new(0),
            checked_out: AtomicBool::new(false),
            on_new_socket: AtomicBool::new(false),
            upload_polled: AtomicBool::new(false),
            upload_cut: AtomicBool::new(false),
            alarm_lost: AtomicBool::new(false),
            over: AtomicBool::new(false),
            state: Mutex::new(State {
                report: CallReport::new(),
                since: started,
                sent_at: started,
                head_at: None,
                earlier: Delivery::NeverSent,
                response: Stage::Awaited,
                has_upload: has_upload && must_be_read(request),
                uploading: has_upload,
                consumed: false,
                queued: false,
                dial_unfinished: false,
                changed_socket: false,
                ending: None,
                observer: None,
                slot: None,
                lease: None,
                child: None,
                budget,
                enforced: false,
                expiry: None,
                listing: None,
                waker: None,
                rare: None,
            }),
            download: Mutex::new(Download::default()),
        }));
        *request.body_mut().call_mut() = Some(call);
    }
}
