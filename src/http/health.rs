use std::collections::BTreeSet;

use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::Drain;
use crate::drain::Until;

/// A `grpc.health.v1.Health` service that follows [`Drain::readiness`].
///
/// It answers for the server as a whole (the empty name) and for each of `services`. The name
/// `liveness` is always SERVING, for a gRPC liveness probe. A watcher hears of a change at once,
/// and its stream ends with UNAVAILABLE when it is [dismissed](Drain::dismissed).
///
/// ```
/// # use tower_drain::{Drain, http::{DrainLayer, grpc_health}};
/// let drain = Drain::new();
/// let router = tonic::transport::Server::builder()
///     .layer(DrainLayer::new(&drain))
///     .add_service(grpc_health(&drain, &["shop.Orders"]));
/// ```
pub fn grpc_health(drain: &Drain, services: &[&str]) -> HealthServer<impl Health + use<>> {
    let services = services.iter().copied().chain([""]).map(str::to_owned).collect();
    HealthServer::new(Readiness { drain: drain.clone(), services })
}

struct Readiness {
    drain: Drain,
    services: BTreeSet<String>,
}

impl Readiness {
    /// The status of a name that does not follow readiness.
    fn fixed_status(&self, service: &str) -> Option<ServingStatus> {
        match service {
            _ if self.services.contains(service) => None,
            "liveness" => Some(ServingStatus::Serving),
            _ => Some(ServingStatus::ServiceUnknown),
        }
    }
}

fn status_of(ready: bool) -> ServingStatus {
    if ready { ServingStatus::Serving } else { ServingStatus::NotServing }
}

fn reply(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl Health for Readiness {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.fixed_status(&request.get_ref().service) {
            Some(ServingStatus::ServiceUnknown) => Err(Status::not_found("unknown service")),
            Some(status) => Ok(Response::new(reply(status))),
            None => Ok(Response::new(reply(status_of(self.drain.readiness().is_ok())))),
        }
    }

    /// `DrainLayer` knows this method by its path, and ends the stream.
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let statuses = match self.fixed_status(&request.get_ref().service) {
            Some(status) => stream::iter([status]).chain(stream::pending()).boxed(),
            None => {
                stream::unfold((self.drain.clone(), None::<bool>), |(drain, told)| async move {
                    let ready = match told {
                        None => drain.readiness().is_ok(),
                        Some(told) => {
                            drain.until(Until::Ready(!told)).await;
                            !told
                        }
                    };
                    Some((status_of(ready), (drain, Some(ready))))
                })
                .boxed()
            }
        };
        Ok(Response::new(statuses.map(|status| Ok(reply(status))).boxed()))
    }
}
