use std::convert::Infallible;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use allocation_counter::measure;
use bytes::Bytes;
use http::{Request, Response, Version};
use http_body::Body;
use http_body_util::Full;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_drain::Drain;
use tower_drain::http::DrainLayer;
use tower_drain::reject::RejectLayer;
use tower_drain::route::RouteLayer;
use tower_drain::track::TrackLayer;

use crate::support::Task;

/// Pending once, and then answers.
fn hello<B>(
    _: Request<B>,
) -> impl Future<Output = Result<Response<Full<Bytes>>, Infallible>> + Send + use<B> {
    let mut polled = false;
    std::future::poll_fn(move |_| match std::mem::replace(&mut polled, true) {
        false => Poll::Pending,
        true => Poll::Ready(Ok(Response::new(Bytes::from_static(&[b'x'; 8000]).into()))),
    })
}

/// The allocations of one request, after a first to warm up.
fn per_request<S, R: Default, B: Body>(service: S) -> u64
where
    S: Service<Request<R>, Response = Response<B>> + Clone,
{
    let serve = |version| {
        let (mut request, cx) = (Request::default(), &mut Context::from_waker(Waker::noop()));
        *request.version_mut() = version;
        let mut call = pin!(service.clone().oneshot(request));
        assert!(call.as_mut().poll(cx).is_pending());
        let Poll::Ready(Ok(response)) = call.poll(cx) else { panic!("no response") };
        let mut body = pin!(response.into_body());
        assert!(matches!(body.as_mut().poll_frame(cx), Poll::Ready(Some(Ok(_)))));
        assert!(matches!(body.poll_frame(cx), Poll::Ready(None)));
    };
    serve(Version::HTTP_11);
    [Version::HTTP_11, Version::HTTP_2]
        .map(|version| measure(|| serve(version)).count_total)
        .into_iter()
        .max()
        .unwrap()
}

#[test]
fn no_layer_allocates_while_serving() {
    for drain in [Drain::new(), Drain::new().child()] {
        let hello = service_fn(hello::<()>);
        let http = DrainLayer::new(&drain);
        let counts = [
            per_request(TrackLayer::new(&drain).layer(hello)),
            per_request(RejectLayer::new(&drain).layer(hello)),
            per_request(RouteLayer::new(&drain, hello).layer(hello)),
            per_request(http.layer(hello)),
            per_request(http.exempt(|_: &Request<()>| false).fallback(hello).layer(hello)),
        ];
        assert_eq!(counts, [0; 5]);
    }
}

#[test]
fn under_router_layer_only_axum_allocates() {
    let router = axum::Router::new().route_service("/", service_fn(hello));
    let count = |router: axum::Router| per_request::<_, axum::body::Body, _>(router);
    // axum boxes the service and the future of any layer, and any body that is not its own.
    let wrap = |response: Response<axum::body::Body>| {
        response.map(|body| http_body_util::Limited::new(body, usize::MAX))
    };
    let boxed = count(router.clone().layer(tower::util::MapResponseLayer::new(wrap)));
    assert!(count(router.layer(DrainLayer::new(&Drain::new()))) <= boxed);
}

#[test]
fn children_leave_no_memory_behind() {
    let parent = Drain::new();
    drop(parent.child());
    let used = measure(|| {
        for batch in 0..10 {
            let children: Vec<Drain> = (0..1000).map(|_| parent.child()).collect();
            let _guard = children[batch].admit();
            children[batch].start();
        }
    });
    assert_eq!(used.bytes_current, 0);
}

#[test]
fn a_burst_of_waiters_and_names_leaves_no_memory_behind() {
    let (drain, task) = (Drain::new(), Task::default());
    let used = measure(|| {
        let mut burst: Vec<_> = (0..10_000)
            .map(|_| drain.track("work", std::future::pending::<()>()).unwrap())
            .collect();
        assert!(burst.iter_mut().all(|work| task.poll(work).is_pending()));
    });
    assert_eq!(used.bytes_current, 0);
}

#[test]
fn threads_that_come_and_go_allocate_nothing() {
    let drain = Drain::new();
    let layer = TrackLayer::new(&drain);
    let visit = || measure(|| drop((drain.admit().unwrap(), layer.clone()))).count_total;
    let total: u64 =
        (0..200).map(|_| std::thread::scope(|scope| scope.spawn(visit).join().unwrap())).sum();
    assert_eq!(total, 0);
}
