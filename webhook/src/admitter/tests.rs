//! A replica whose table stays empty, beside a stand-in for a controller. A real one would send it the mappings.

use std::{
    fs,
    future::pending,
    sync::atomic::{AtomicUsize, Ordering},
};

use gatefold_model::{mapping::Target, table::Change};
use gatefold_proto::v1::{
    ConfirmResponse, ListMappingsRequest, ListMappingsResponse, MappingUpdate, WatchMappingsRequest,
    mapping_update::Kind,
    mappings_server::{Mappings, MappingsServer},
};
use gatefold_service::{
    client::{Controller, ControllerFlags},
    metrics::Metrics,
    server::Server,
    tls::{Identity, MinVersion},
};
use http_body_util::Full;
use serde_json::json;
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use super::*;
use crate::body::Reader;

/// Knows the name `new` in every namespace.
#[derive(Default)]
struct StandIn {
    questions: AtomicUsize,
}

#[tonic::async_trait]
impl Mappings for StandIn {
    type WatchStream = Streaming<MappingUpdate>;

    async fn list(&self, _: Request<ListMappingsRequest>) -> Result<Response<ListMappingsResponse>, Status> {
        Err(Status::unimplemented("list"))
    }

    async fn watch(&self, _: Request<WatchMappingsRequest>) -> Result<Response<Self::WatchStream>, Status> {
        Err(Status::unimplemented("watch"))
    }

    async fn confirm(&self, request: Request<ConfirmRequest>) -> Result<Response<ConfirmResponse>, Status> {
        self.questions.fetch_add(1, Ordering::SeqCst);
        let target = Some(Arc::new(Target::Alias("example.com/card".into())));
        let mapping = Change::Mapping { namespace: request.into_inner().namespace, name: "new".into(), target };
        Ok(Response::new(ConfirmResponse { table: Some(MappingUpdate::new(Kind::SnapshotEnd, [mapping])) }))
    }
}

/// Serves `stand_in` on loopback, and keeps the client's files in `folder`.
async fn connect(stand_in: Arc<StandIn>, folder: &TempDir) -> Controller {
    let pair = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let identity = Arc::new(Identity::default());
    identity.set(pair.cert.pem().as_bytes(), pair.signing_key.serialize_pem().as_bytes()).unwrap();
    let tls = identity.acceptor(MinVersion::Tls13).unwrap();
    let server = Server::bind(([127, 0, 0, 1], 0).into(), Some(tls), 8).await.unwrap();
    let urls = vec![format!("https://{}", server.address().unwrap()).parse().unwrap()];
    tokio::spawn(server.serve(MappingsServer::from_arc(stand_in), CancellationToken::new()));

    let [controller_ca, token_file] = ["ca.crt", "token"].map(|name| folder.path().join(name));
    fs::write(&controller_ca, pair.cert.pem()).unwrap();
    fs::write(&token_file, "token").unwrap();
    let controller = Controller::new(ControllerFlags { urls, controller_ca, token_file });
    let (report, mut sessions) = mpsc::unbounded_channel();
    let link = controller.clone();
    tokio::spawn(async move {
        let hold = |session| {
            report.send(session).unwrap();
            pending()
        };
        link.keep_connected(hold).await;
    });
    sessions.recv().await.unwrap().established();
    controller
}

async fn outcome_for(admitter: &Admitter, name: &str) -> Outcome {
    let container = json!({"name": "main", "resources": {"limits": {format!("gatefold.dev/{name}"): "1"}}});
    let request = json!({
        "uid": "a-review",
        "operation": "CREATE",
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "namespace": "team",
        "object": {"metadata": {}, "spec": {"containers": [container]}},
    });
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    let reader = Reader::default();
    let received = reader.read("/pods", Full::new(review.to_string().into())).await.ok().unwrap();
    admitter.answer_for_pod(Stage::Mutate, &received).await.ok().unwrap().outcome
}

#[tokio::test]
async fn only_the_questions_that_end_in_a_refusal_use_up_a_namespaces_rate() {
    const PODS: usize = 300;
    let (stand_in, folder) = (Arc::new(StandIn::default()), TempDir::new().unwrap());
    let confirmer = Confirmer::new(connect(stand_in.clone(), &folder).await, &Metrics::default());
    let mirror = Arc::new(Mirror::default());
    mirror.apply(MappingUpdate::new(Kind::SnapshotEnd, []), &mut Table::default());
    let admitter =
        Admitter { mirror, vocabulary: Vocabulary::default(), is_placement_on: false, default_api: None, confirmer };

    for pod in 0..PODS {
        assert_eq!(outcome_for(&admitter, "new").await, Outcome::Translated, "pod {pod}");
    }
    assert_eq!(stand_in.questions.swap(0, Ordering::SeqCst), PODS);

    for _ in 0..PODS {
        assert_eq!(outcome_for(&admitter, "typo").await, Outcome::Refused);
    }
    let questions = stand_in.questions.load(Ordering::SeqCst);
    assert!((50..PODS).contains(&questions), "{questions} questions");
}
