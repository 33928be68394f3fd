//! The routes. Nothing here knows what is cached.

use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use axum::{Json, Router};
use cachekit::Tx;
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Deserialize;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};
use tower_http::trace::{DefaultOnResponse, TraceLayer};
use tracing::{Level, Span};

use crate::products::{Product, Products};

const LARGEST_BATCH: usize = 1000;

pub fn router(products: Products, prometheus: PrometheusHandle) -> Router {
    let metrics = |State(products): State<Products>| async move {
        products.cache.publish_metrics();
        prometheus.render()
    };
    let log = TraceLayer::new_for_http()
        .make_span_with(request_span)
        .on_response(DefaultOnResponse::new().level(Level::INFO));
    Router::new()
        .route("/products", get(find_many))
        .route("/products/{id}", get(find))
        .route("/products/{id}/price", put(set_price))
        .route("/categories/{category}/top-ten", get(top_ten))
        .route("/metrics", get(metrics))
        // The last layer is the first to see a request.
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(log)
        .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
        .with_state(products)
}

/// At the level ERROR so that no log filter takes the request id from the lines that it keeps.
fn request_span(request: &Request) -> Span {
    let id = request.headers().get("x-request-id");
    tracing::error_span!(
        "request",
        request_id = id.and_then(|id| id.to_str().ok()),
        method = %request.method(),
        path = request.uri().path(),
    )
}

async fn find(State(products): State<Products>, Path(id): Path<i64>) -> Reply<Product> {
    products.find(id).await?.map(Json).ok_or(Error::NotFound)
}

#[derive(Deserialize)]
struct Batch {
    ids: String,
}

async fn find_many(
    State(products): State<Products>,
    Query(batch): Query<Batch>,
) -> Reply<Vec<Product>> {
    let ids: Result<Vec<i64>, _> = batch.ids.split(',').map(str::parse).collect();
    match ids {
        Ok(ids) if ids.len() <= LARGEST_BATCH => {
            let found = products.find_many(&ids).await?;
            Ok(Json(found.into_values().collect()))
        }
        _ => Err(Error::BadRequest(format!(
            "`ids` takes 1 to {LARGEST_BATCH} integers, separated by commas"
        ))),
    }
}

async fn top_ten(
    State(products): State<Products>,
    Path(category): Path<String>,
) -> Reply<Vec<Product>> {
    if category.contains('\0') {
        return Err(Error::BadRequest("a category cannot hold NUL".into()));
    }
    Ok(Json(products.top_ten(&category).await?))
}

#[derive(Deserialize)]
struct Price {
    cents: u32,
}

async fn set_price(
    State(products): State<Products>,
    Path(id): Path<i64>,
    Json(price): Json<Price>,
) -> Reply<Product> {
    let mut tx = Tx::begin(&products.pool).await?;
    let product = products.set_price(&mut tx, id, price.cents).await?;
    let product = product.ok_or(Error::NotFound)?;
    tx.commit().await?; // From here on, no instance serves the old price.
    Ok(Json(product))
}

type Reply<T> = Result<Json<T>, Error>;

enum Error {
    BadRequest(String),
    NotFound,
    Database(sqlx::Error),
}

impl<E: Into<sqlx::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Database(error.into())
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        match self {
            Self::BadRequest(why) => (StatusCode::BAD_REQUEST, why).into_response(),
            Self::NotFound => (StatusCode::NOT_FOUND, "no such product").into_response(),
            Self::Database(error) => {
                tracing::error!(%error, "the database failed");
                StatusCode::INTERNAL_SERVER_ERROR.into_response()
            }
        }
    }
}
