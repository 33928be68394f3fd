//! The routes. Nothing here knows what is cached.

use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::{Json, Router};
use cachekit::Tx;
use serde::{Deserialize, Serialize};
use sqlx::Postgres;

use crate::Blog;
use crate::rows::{Article, Comment, Summary, User};

pub fn router(blog: Blog) -> Router {
    let one_article = get(article).put(edit).delete(delete_article);
    Router::new()
        .route("/users", post(register))
        .route("/users/named/{name}", get(user_named))
        .route("/users/{id}/articles", get(written_by))
        .route("/users/{id}/favourites", get(favourites))
        .route("/articles", get(latest).post(publish))
        .route("/articles/{id}", one_article)
        .route("/articles/{id}/comments", get(comments).post(comment))
        .route("/comments/{id}", delete(delete_comment))
        .route("/me/name", put(rename))
        .route("/me/feed", get(feed))
        .route("/me/follows/{id}", put(follow).delete(unfollow))
        .route("/me/favourites/{id}", put(favourite).delete(unfavourite))
        .with_state(blog)
}

/// The user who makes the request. Replace this with your authentication.
struct Viewer(i64);

impl FromRequestParts<Blog> for Viewer {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(request: &mut Parts, _: &Blog) -> Result<Self, Self::Rejection> {
        let header = request.headers.get("x-user-id");
        let id = header.and_then(|id| id.to_str().ok()?.parse().ok());
        let refusal = (StatusCode::UNAUTHORIZED, "`x-user-id` must be a user's id");
        id.map(Self).ok_or(refusal)
    }
}

#[derive(Deserialize)]
struct Paging {
    #[serde(default)]
    page: u16,
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

#[derive(Deserialize)]
struct Draft {
    title: String,
    body: String,
}

#[derive(Deserialize)]
struct NewComment {
    body: String,
}

#[derive(Serialize)]
struct ArticlePage {
    article: Article,
    is_favourite: bool,
}

type Id = Path<i64>;

async fn user_named(blog: State<Blog>, name: Path<String>) -> Reply<User> {
    Ok(Json(blog.user_named(&name).await?.ok_or(NOT_FOUND)?))
}

async fn article(
    blog: State<Blog>,
    viewer: Result<Viewer, (StatusCode, &'static str)>,
    Path(id): Id,
) -> Reply<ArticlePage> {
    let article = blog.article(id).await?.ok_or(NOT_FOUND)?;
    let is_favourite = match viewer {
        Ok(Viewer(me)) => blog.favourite_ids(me).await?.contains(&id),
        Err(_) => false,
    };
    Ok(Json(ArticlePage {
        article,
        is_favourite,
    }))
}

async fn comments(blog: State<Blog>, Path(id): Id, at: Query<Paging>) -> Reply<Vec<Comment>> {
    Ok(Json(blog.comments(id, at.page).await?))
}

async fn latest(blog: State<Blog>, at: Query<Paging>) -> Reply<Vec<Summary>> {
    Ok(Json(blog.latest(at.page).await?))
}

async fn written_by(blog: State<Blog>, Path(id): Id, at: Query<Paging>) -> Reply<Vec<Summary>> {
    Ok(Json(blog.written_by(id, at.page).await?))
}

async fn favourites(blog: State<Blog>, Path(id): Id, at: Query<Paging>) -> Reply<Vec<Summary>> {
    Ok(Json(blog.favourites(id, at.page).await?))
}

async fn feed(blog: State<Blog>, Viewer(me): Viewer, at: Query<Paging>) -> Reply<Vec<Summary>> {
    Ok(Json(blog.feed(me, at.page).await?))
}

/// Runs `write` in a transaction. Once this returns, no instance serves a page from before it.
async fn commit<T>(
    blog: &Blog,
    write: impl AsyncFnOnce(&mut Tx<Postgres>) -> sqlx::Result<T>,
) -> Reply<T> {
    let mut tx = Tx::begin(&blog.pool).await?;
    let result = write(&mut tx).await?;
    tx.commit().await?;
    Ok(Json(result))
}

async fn register(blog: State<Blog>, new: Json<Name>) -> Reply<User> {
    commit(&blog, async |tx| blog.register(tx, &new.name).await).await
}

async fn rename(blog: State<Blog>, Viewer(me): Viewer, new: Json<Name>) -> Reply<User> {
    commit(&blog, async |tx| blog.rename(tx, me, &new.name).await).await
}

async fn follow(blog: State<Blog>, Viewer(me): Viewer, Path(id): Id) -> Reply<()> {
    commit(&blog, async |tx| blog.follow(tx, me, id).await).await
}

async fn unfollow(blog: State<Blog>, Viewer(me): Viewer, Path(id): Id) -> Reply<()> {
    commit(&blog, async |tx| blog.unfollow(tx, me, id).await).await
}

async fn publish(blog: State<Blog>, Viewer(me): Viewer, new: Json<Draft>) -> Reply<i64> {
    let Draft { title, body } = &*new;
    commit(&blog, async |tx| blog.publish(tx, me, title, body).await).await
}

async fn edit(blog: State<Blog>, Viewer(me): Viewer, Path(id): Id, new: Json<Draft>) -> Reply<()> {
    let Draft { title, body } = &*new;
    commit(&blog, async |tx| blog.edit(tx, me, id, title, body).await).await
}

async fn delete_article(blog: State<Blog>, Viewer(me): Viewer, Path(id): Id) -> Reply<Vec<i64>> {
    commit(&blog, async |tx| blog.delete_article(tx, me, id).await).await
}

async fn favourite(blog: State<Blog>, Viewer(me): Viewer, Path(id): Id) -> Reply<()> {
    commit(&blog, async |tx| blog.favourite(tx, me, id).await).await
}

async fn unfavourite(blog: State<Blog>, Viewer(me): Viewer, Path(id): Id) -> Reply<()> {
    commit(&blog, async |tx| blog.unfavourite(tx, me, id).await).await
}

async fn comment(
    blog: State<Blog>,
    Viewer(me): Viewer,
    Path(id): Id,
    new: Json<NewComment>,
) -> Reply<i64> {
    commit(&blog, async |tx| blog.comment(tx, me, id, &new.body).await).await
}

async fn delete_comment(blog: State<Blog>, Viewer(me): Viewer, Path(id): Id) -> Reply<i64> {
    commit(&blog, async |tx| blog.delete_comment(tx, me, id).await).await
}

type Reply<T> = Result<Json<T>, Error>;

struct Error(sqlx::Error);

const NOT_FOUND: Error = Error(sqlx::Error::RowNotFound);

impl<E: Into<sqlx::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Error {
    /// The schema's constraints validate the input, so their SQLSTATEs are the caller's mistakes.
    fn into_response(self) -> Response {
        let code = self.0.as_database_error().and_then(|error| error.code());
        let answer = match (&self.0, code.as_deref()) {
            (sqlx::Error::RowNotFound, _) | (_, Some("23503")) => {
                (StatusCode::NOT_FOUND, "no such user, article or comment")
            }
            (_, Some("23505")) => (StatusCode::CONFLICT, "that name is taken"),
            (_, Some("23514")) => (
                StatusCode::BAD_REQUEST,
                "a name is 1 to 40 ASCII letters, digits, `-` or `_`; \
                 a title is 1 to 200 characters, and a comment 1 to 2,000",
            ),
            (_, Some("22021")) => (StatusCode::BAD_REQUEST, "text cannot hold NUL"),
            (error, _) => {
                tracing::error!(%error, "the database failed");
                (StatusCode::INTERNAL_SERVER_ERROR, "the database failed")
            }
        };
        answer.into_response()
    }
}
