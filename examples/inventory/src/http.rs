//! The routes.

use std::num::NonZeroU32;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use cachekit::Tx;
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Deserialize;

use crate::inventory::{Inventory, Level, Reservation};

type Failure = (StatusCode, &'static str);

const NO_SUCH_ITEM: Failure = (StatusCode::NOT_FOUND, "no such item");

pub fn router(inventory: Inventory, prometheus: PrometheusHandle) -> Router {
    Router::new()
        .route("/stock/{id}", get(level))
        .route("/stock/{id}/reservations", post(reserve))
        .route("/metrics", get(async move || prometheus.render()))
        .with_state(inventory)
}

async fn level(
    State(inventory): State<Inventory>,
    Path(id): Path<i64>,
) -> Result<Json<Level>, Failure> {
    let level = inventory.level(&inventory.pool, id).await;
    level.map_err(internal)?.map(Json).ok_or(NO_SUCH_ITEM)
}

#[derive(Deserialize)]
struct Order {
    quantity: NonZeroU32,
}

async fn reserve(
    State(inventory): State<Inventory>,
    Path(id): Path<i64>,
    Json(order): Json<Order>,
) -> Result<StatusCode, Failure> {
    let mut tx = Tx::begin(&inventory.pool).await.map_err(internal)?;
    let reservation = inventory.reserve(&mut tx, id, order.quantity).await;
    match reservation.map_err(internal)? {
        Reservation::Made => {
            tx.commit().await.map_err(internal)?;
            Ok(StatusCode::CREATED)
        }
        Reservation::TooFewLeft => Err((StatusCode::CONFLICT, "too few are left")),
        Reservation::NoSuchItem => Err(NO_SUCH_ITEM),
    }
}

fn internal(error: impl Into<sqlx::Error>) -> Failure {
    let error = error.into();
    tracing::error!(%error, "the database failed");
    (StatusCode::INTERNAL_SERVER_ERROR, "the database failed")
}
