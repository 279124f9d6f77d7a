//! The routes, and the checks that come before a body is parsed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::{BodyDataStream, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures_util::StreamExt;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::time::timeout;

use super::error::{ApiError, ApiResult, json_response, quote};
use super::reply::Reply;
use super::request::{Api, Model};
use super::worker::Worker;

const MAX_BODY_BYTES: usize = 4 << 20;
const BODY_PATIENCE: Duration = Duration::from_secs(60);

pub struct Service {
    pub model: Model,
    pub key: Option<String>,
    pub worker: Worker,
}

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(|service, request| generate(Api::Chat, service, request)))
        .route("/v1/completions", post(|service, request| generate(Api::Completions, service, request)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route_layer(from_fn_with_state(service.clone(), guard))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .method_not_allowed_fallback(|request| async { no_route(StatusCode::METHOD_NOT_ALLOWED, request) })
        .fallback(|request| async { no_route(StatusCode::NOT_FOUND, request) })
        .with_state(service)
}

/// Checks the API key, and counts the response.
async fn guard(State(service): Shared, request: Request, next: Next) -> Response {
    let response = if service.key.as_ref().is_none_or(|key| has_key(request.headers(), key)) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'";
        refuse(request, ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key")).into_response()
    };
    service.worker.metrics().responded(response.status());
    response
}

fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    credentials.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && given.trim_start().as_bytes().ct_eq(key.as_bytes()).into()
    })
}

async fn generate(api: Api, State(service): Shared, request: Request) -> ApiResult<Response> {
    let arrived = Instant::now();
    if let Err(error) = service.worker.check_room(1) {
        return Err(refuse(request, error));
    }
    let late =
        |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {BODY_PATIENCE:?} to arrive"));
    let body = timeout(BODY_PATIENCE, read_body(request)).await.map_err(late)??;
    let shared = service.clone();
    let (prompts, format) = tokio::task::spawn_blocking(move || shared.model.prepare(api, &body)).await??;
    let updates = service.worker.submit(prompts, arrived)?;
    Reply::new(service, format, updates).respond().await
}

async fn read_body(request: Request) -> ApiResult<Vec<u8>> {
    let too_large = || {
        let message = format!("the body is larger than the limit of {} MiB", MAX_BODY_BYTES >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).code("request_too_large")
    };
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(refuse(request, too_large()));
    }
    if request.headers().get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        let message = "this server does not support Content-Encoding; send the body uncompressed";
        return Err(refuse(request, ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message)));
    }
    let (mut pieces, mut body) = (request.into_body().into_data_stream(), Vec::new());
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|error| ApiError::bad_request(format!("cannot read the body: {error}")))?;
        if body.len() + piece.len() > MAX_BODY_BYTES {
            discard(pieces);
            return Err(too_large());
        }
        body.extend_from_slice(&piece);
    }
    Ok(body)
}

/// Answers without looking at the body.
fn refuse(request: Request, error: ApiError) -> ApiError {
    if !request.headers().contains_key(header::EXPECT) {
        discard(request.into_body().into_data_stream());
    }
    error
}

/// To close a connection on unread bytes resets it, and a client that is still sending then never sees the answer.
fn discard(mut pieces: BodyDataStream) {
    tokio::spawn(timeout(BODY_PATIENCE, async move { while let Some(Ok(_)) = pieces.next().await {} }));
}

fn no_route(status: StatusCode, request: Request) -> ApiError {
    let message = format!(
        "this server does not support {} {}; it has POST /v1/chat/completions and /v1/completions, \
         and GET /v1/models, /health and /metrics",
        request.method(),
        quote(request.uri().path())
    );
    refuse(request, ApiError::new(status, message))
}

async fn models(State(service): Shared) -> Response {
    json_response(&json!({ "object": "list", "data": [describe(&service.model)] }))
}

async fn model(State(service): Shared, name: Result<Path<String>, PathRejection>) -> ApiResult<Response> {
    service.model.check_name(&name.map_err(|error| ApiError::invalid("model", error.body_text()))?)?;
    Ok(json_response(&describe(&service.model)))
}

fn describe(model: &Model) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "wustite",
        "max_model_len": model.limits.max_sequence_tokens(),
    })
}

async fn health(State(service): Shared) -> ApiResult<Response> {
    service.worker.check_health().map(|()| json_response(&json!({ "status": "ok" })))
}

async fn metrics(State(service): Shared) -> ApiResult<Response> {
    let text = service.worker.metrics().render().map_err(|error| ApiError::internal(error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}
