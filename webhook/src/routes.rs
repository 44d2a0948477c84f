//! The webhook's HTTP face.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Instant, SystemTime},
};

use bytes::Bytes;
use gatefold_model::{admission::Translation, legacy::LegacyMode};
use gatefold_service::{daemon::Daemon, metrics::Counters, probes::response};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION};
use http_body_util::Full;
use hyper::body::Incoming;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use crate::{
    admitter::{Admitter, Stage},
    body, conversion, cordons,
    review::{self, Question},
};

pub struct Routes {
    reader: body::Reader,
    admitter: Admitter,
    legacy_mode: LegacyMode,
    shutdown: CancellationToken,
    reviews: Counters<2>,
    durations: Histogram,
}

#[derive(Clone, Copy)]
enum Route {
    Pods(Stage),
    Cordons,
    Convert,
}

pub struct Rejection(pub StatusCode, pub String);

impl Routes {
    pub fn new(admitter: Admitter, legacy_mode: LegacyMode, daemon: &Daemon) -> Self {
        Self {
            reader: body::Reader::default(),
            admitter,
            legacy_mode,
            shutdown: daemon.shutdown.clone(),
            reviews: daemon.metrics.add("webhook_reviews", "Admission reviews, by path and outcome"),
            durations: daemon.metrics.histogram(
                "webhook_review_duration_seconds",
                "The time from a review's headers to its answer",
                exponential_buckets(0.000_05, 4.0, 9),
            ),
        }
    }

    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        let (started, version) = (Instant::now(), request.version());
        let (path, route) = match request.uri().path() {
            "/pods" => ("/pods", Route::Pods(Stage::Mutate)),
            "/validate-pods" => ("/validate-pods", Route::Pods(Stage::Validate)),
            "/cordons" => ("/cordons", Route::Cordons),
            "/convert" => ("/convert", Route::Convert),
            _ => {
                return Ok(Rejection(
                    StatusCode::NOT_FOUND,
                    "try /pods, /validate-pods, /cordons or /convert".to_owned(),
                )
                .into());
            }
        };
        let (outcome, mut response) = match self.review(route, request).await {
            Ok((outcome, body)) => (outcome, response(StatusCode::OK, "application/json", body)),
            Err(rejection) => ("error", rejection.into()),
        };
        self.reviews.get_or_create(&[("path", path), ("outcome", outcome)]).inc();
        self.durations.observe(started.elapsed().as_secs_f64());
        if version == Version::HTTP_11 && self.shutdown.is_cancelled() {
            // Empties the API server's pool while we still answer, so that no review meets a closing connection.
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }

    async fn review(&self, route: Route, request: Request<Incoming>) -> Result<(&'static str, Vec<u8>), Rejection> {
        if request.method() != Method::POST {
            return Err(Rejection(StatusCode::METHOD_NOT_ALLOWED, "POST a review".to_owned()));
        }
        let received = self.reader.read(request.into_body()).await?;
        let body = &received.bytes;
        let malformed = |kind| move |cause| Rejection(StatusCode::BAD_REQUEST, format!("malformed {kind}: {cause}"));
        match route {
            Route::Pods(stage) => {
                self.review_pod(stage, Question::parse(body).map_err(malformed("AdmissionReview"))?).await
            }
            Route::Cordons => cordons::answer(body, SystemTime::now()).map_err(malformed("AdmissionReview")),
            Route::Convert => conversion::answer(body, self.legacy_mode).map_err(malformed("ConversionReview")),
        }
    }

    async fn review_pod(&self, stage: Stage, question: Question<'_>) -> Result<(&'static str, Vec<u8>), Rejection> {
        let verdict = match &question.new_pod {
            Some(pod) => self.admitter.judge(stage, &question.namespace, pod).await.ok_or_else(|| {
                Rejection(StatusCode::SERVICE_UNAVAILABLE, "no mapping table has been received yet".to_owned())
            })?,
            None => Ok(Translation::default()),
        };
        let outcome = match &verdict {
            Ok(translation) if translation.patch.is_empty() => "allowed",
            Ok(_) => "translated",
            Err(message) => {
                debug!("refused a pod: {message}");
                "refused"
            }
        };
        let body = review::reply(&question.uid, &verdict);
        Ok((outcome, body.map_err(|error| Rejection(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?))
    }
}

impl From<Rejection> for Response<Full<Bytes>> {
    fn from(Rejection(status, message): Rejection) -> Self {
        debug!(%status, "rejected a request: {message}");
        response(status, "text/plain; charset=utf-8", message + "\n")
    }
}
