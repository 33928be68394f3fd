//! The writes. Each names the rows that it changed, and the lists that a row joined or left.
//!
//! A write to a row that is missing, or is another user's, fails with `RowNotFound`.

use cachekit::{cache_config, evicts, key};
use sqlx::{Postgres, Result, query, query_as, query_scalar};

use crate::Blog;
use crate::rows::User;

type Tx = cachekit::Tx<Postgres>;

#[cache_config(cache = self.cache)]
impl Blog {
    /// A lookup may have cached that nobody has this name.
    #[evicts(key = key!("user-named:{name}", name = name.to_ascii_lowercase()))]
    pub async fn register(&self, tx: &mut Tx, name: &str) -> Result<User> {
        let insert = query_as("INSERT INTO users (name) VALUES ($1) RETURNING *");
        insert.bind(name).fetch_one(&mut **tx).await
    }

    /// The lookup of the old name depends on `user:{id}`, as does every page that shows it.
    #[evicts(key = "user:{id}", key = key!("user-named:{name}", name = name.to_ascii_lowercase()))]
    pub async fn rename(&self, tx: &mut Tx, id: i64, name: &str) -> Result<User> {
        let update = query_as("UPDATE users SET name = $2 WHERE id = $1 RETURNING *");
        update.bind(id).bind(name).fetch_one(&mut **tx).await
    }

    #[evicts(tags = ["follows-of:{user}"])]
    pub async fn follow(&self, tx: &mut Tx, user: i64, author: i64) -> Result<()> {
        let insert = query("INSERT INTO follows VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(user).bind(author).execute(&mut **tx).await?;
        Ok(())
    }

    #[evicts(tags = ["follows-of:{user}"])]
    pub async fn unfollow(&self, tx: &mut Tx, user: i64, author: i64) -> Result<()> {
        let delete = query("DELETE FROM follows WHERE user_id = $1 AND author_id = $2");
        delete.bind(user).bind(author).execute(&mut **tx).await?;
        Ok(())
    }

    /// Returns the new id, which a reader may have cached as missing.
    #[evicts(key = |id| "article:{id}", tags = ["articles", "articles-by:{author}"])]
    pub async fn publish(&self, tx: &mut Tx, author: i64, title: &str, body: &str) -> Result<i64> {
        let insert =
            "INSERT INTO articles (author_id, title, body) VALUES ($1, $2, $3) RETURNING id";
        let insert = query_scalar(insert).bind(author).bind(title).bind(body);
        insert.fetch_one(&mut **tx).await
    }

    #[evicts(key = "article:{id}")]
    pub async fn edit(
        &self,
        tx: &mut Tx,
        author: i64,
        id: i64,
        title: &str,
        body: &str,
    ) -> Result<()> {
        let update = query(
            "UPDATE articles SET title = $3, body = $4 WHERE author_id = $1 AND id = $2 RETURNING id",
        );
        let update = update.bind(author).bind(id).bind(title).bind(body);
        update.fetch_one(&mut **tx).await?;
        Ok(())
    }

    /// Deletes its comments and favourites too, and returns the users whose favourite it was.
    #[evicts(
        key = "article:{id}",
        tags = [
            "articles",
            "articles-by:{author}",
            "comments-on:{id}",
            |users| users.iter().map(|user| key!("favourites-of:{user}")),
        ],
    )]
    pub async fn delete_article(&self, tx: &mut Tx, author: i64, id: i64) -> Result<Vec<i64>> {
        // The lock keeps new favourites out.
        let lock = query("SELECT FROM articles WHERE author_id = $1 AND id = $2 FOR UPDATE");
        lock.bind(author).bind(id).fetch_one(&mut **tx).await?;
        let delete = query_scalar(
            "WITH article AS (DELETE FROM articles WHERE id = $1)
             DELETE FROM favourites WHERE article_id = $1 RETURNING user_id",
        );
        delete.bind(id).fetch_all(&mut **tx).await
    }

    /// The article's row changes too, since it holds the count.
    #[evicts(key = "article:{article}", tags = ["favourites-of:{user}"])]
    pub async fn favourite(&self, tx: &mut Tx, user: i64, article: i64) -> Result<()> {
        let insert = query(
            "WITH added AS (INSERT INTO favourites VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING *)
             UPDATE articles SET favourites = favourites + 1 FROM added WHERE id = article_id",
        );
        insert.bind(user).bind(article).execute(&mut **tx).await?;
        Ok(())
    }

    #[evicts(key = "article:{article}", tags = ["favourites-of:{user}"])]
    pub async fn unfavourite(&self, tx: &mut Tx, user: i64, article: i64) -> Result<()> {
        let delete = query(
            "WITH gone AS (DELETE FROM favourites WHERE user_id = $1 AND article_id = $2 RETURNING *)
             UPDATE articles SET favourites = favourites - 1 FROM gone WHERE id = article_id",
        );
        delete.bind(user).bind(article).execute(&mut **tx).await?;
        Ok(())
    }

    /// Returns the comment's id.
    #[evicts(tags = ["comments-on:{article}"])]
    pub async fn comment(&self, tx: &mut Tx, author: i64, article: i64, body: &str) -> Result<i64> {
        let insert =
            "INSERT INTO comments (author_id, article_id, body) VALUES ($1, $2, $3) RETURNING id";
        let insert = query_scalar(insert).bind(author).bind(article).bind(body);
        insert.fetch_one(&mut **tx).await
    }

    /// Returns the id of the comment's article.
    #[evicts(tags = [|article| "comments-on:{article}"])]
    pub async fn delete_comment(&self, tx: &mut Tx, author: i64, id: i64) -> Result<i64> {
        let delete = "DELETE FROM comments WHERE author_id = $1 AND id = $2 RETURNING article_id";
        let delete = query_scalar(delete).bind(author).bind(id);
        delete.fetch_one(&mut **tx).await
    }
}
