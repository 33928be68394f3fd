//! The queries. Each names the lists that it selects from, and the rows that it got.

use cachekit::{cache_config, cached, depends_on, depends_on_tag, key};

use crate::Blog;
use crate::rows::{Article, Comment, Summary, User};

#[cache_config(cache = self.cache)]
impl Blog {
    /// All spellings of a name share one entry, which ends when its user is renamed.
    #[cached(key = key!("user-named:{name}", name = name.to_ascii_lowercase()), skip(name))]
    pub async fn user_named(&self, name: &str) -> sqlx::Result<Option<User>> {
        let select = sqlx::query_as("SELECT id, name FROM users WHERE lower(name) = $1");
        let select = select.bind(name.to_ascii_lowercase());
        let user: Option<User> = select.fetch_optional(&self.pool).await?;
        if let Some(user) = &user {
            depends_on(key!("user:{user.id}"));
        }
        Ok(user)
    }

    #[cached(key = "article:{id}")]
    pub async fn article(&self, id: i64) -> sqlx::Result<Option<Article>> {
        let select = sqlx::query_as(
            "SELECT a.id, title, body, favourites, author_id, u.name AS author
             FROM articles a JOIN users u ON u.id = author_id
             WHERE a.id = $1",
        );
        let article: Option<Article> = select.bind(id).fetch_optional(&self.pool).await?;
        if let Some(article) = &article {
            depends_on(key!("user:{article.author_id}"));
        }
        Ok(article)
    }

    /// A comment is never edited, so the list's tag covers the comments' own rows.
    #[cached(key = "comments:{article}:{page}", tags = ["comments-on:{article}"])]
    pub async fn comments(&self, article: i64, page: u16) -> sqlx::Result<Vec<Comment>> {
        let select = sqlx::query_as(
            "SELECT c.id, body, author_id, u.name AS author
             FROM comments c JOIN users u ON u.id = author_id
             WHERE article_id = $1 ORDER BY c.id DESC LIMIT 10 OFFSET 10 * $2",
        );
        let select = select.bind(article).bind(i32::from(page));
        let comments: Vec<Comment> = select.fetch_all(&self.pool).await?;
        for comment in &comments {
            depends_on(key!("user:{comment.author_id}"));
        }
        Ok(comments)
    }

    #[cached(key = "latest:{page}", tags = ["articles"])]
    pub async fn latest(&self, page: u16) -> sqlx::Result<Vec<Summary>> {
        let select = sqlx::query_as(
            "SELECT a.id, title, favourites, author_id, u.name AS author
             FROM articles a JOIN users u ON u.id = author_id
             ORDER BY a.id DESC LIMIT 10 OFFSET 10 * $1",
        );
        let select = select.bind(i32::from(page));
        Ok(depend_on_rows(select.fetch_all(&self.pool).await?))
    }

    #[cached(key = "written:{author}:{page}", tags = ["articles-by:{author}"])]
    pub async fn written_by(&self, author: i64, page: u16) -> sqlx::Result<Vec<Summary>> {
        let select = sqlx::query_as(
            "SELECT a.id, title, favourites, author_id, u.name AS author
             FROM articles a JOIN users u ON u.id = author_id
             WHERE author_id = $1 ORDER BY a.id DESC LIMIT 10 OFFSET 10 * $2",
        );
        let select = select.bind(author).bind(i32::from(page));
        Ok(depend_on_rows(select.fetch_all(&self.pool).await?))
    }

    #[cached(key = "favourites:{user}:{page}", tags = ["favourites-of:{user}"])]
    pub async fn favourites(&self, user: i64, page: u16) -> sqlx::Result<Vec<Summary>> {
        let select = sqlx::query_as(
            "SELECT a.id, title, favourites, author_id, u.name AS author
             FROM favourites JOIN articles a ON a.id = article_id JOIN users u ON u.id = author_id
             WHERE user_id = $1 ORDER BY article_id DESC LIMIT 10 OFFSET 10 * $2",
        );
        let select = select.bind(user).bind(i32::from(page));
        Ok(depend_on_rows(select.fetch_all(&self.pool).await?))
    }

    /// The viewer's part of an article's page. It is kept apart so that all share the article.
    #[cached(key = "favourite-ids:{user}", tags = ["favourites-of:{user}"])]
    pub async fn favourite_ids(&self, user: i64) -> sqlx::Result<Vec<i64>> {
        sqlx::query_scalar("SELECT article_id FROM favourites WHERE user_id = $1 ORDER BY 1")
            .bind(user)
            .fetch_all(&self.pool)
            .await
    }

    #[cached(key = "followed:{user}", tags = ["follows-of:{user}"])]
    pub async fn followed_by(&self, user: i64) -> sqlx::Result<Vec<i64>> {
        sqlx::query_scalar("SELECT author_id FROM follows WHERE user_id = $1 ORDER BY 1")
            .bind(user)
            .fetch_all(&self.pool)
            .await
    }

    /// The call to `followed_by` is a dependency by itself.
    #[cached(key = "feed:{user}:{page}")]
    pub async fn feed(&self, user: i64, page: u16) -> sqlx::Result<Vec<Summary>> {
        let authors = self.followed_by(user).await?;
        // An author with nothing on this page can still publish, and so change it.
        for author in &authors {
            depends_on_tag(key!("articles-by:{author}"));
        }
        let select = sqlx::query_as(
            "SELECT a.id, title, favourites, author_id, u.name AS author
             FROM articles a JOIN users u ON u.id = author_id
             WHERE author_id = ANY($1) ORDER BY a.id DESC LIMIT 10 OFFSET 10 * $2",
        );
        let select = select.bind(authors).bind(i32::from(page));
        Ok(depend_on_rows(select.fetch_all(&self.pool).await?))
    }
}

/// Makes the list that is being loaded end when one of its articles or authors changes.
fn depend_on_rows(articles: Vec<Summary>) -> Vec<Summary> {
    for article in &articles {
        depends_on(key!("article:{article.id}"));
        depends_on(key!("user:{article.author_id}"));
    }
    articles
}
