//! A process that evicts on the service's behalf: an outbox relay, or change data capture.
//! It runs until it is killed.

use std::future::pending;

use cachekit::outbox::Relay;
use cachekit_cdc::Cdc;
use sqlx::PgPool;

use super::Assignment;
use crate::plan::Strategy;

const CDC_CONFIG: &str = r#"
    [[table]]
    name = "items"
    keys = ["item:{id}", "brief:{id}"]
    tags = ["shelf:{shelf}"]
    version = "version"
"#;

pub async fn run(assignment: Assignment) -> anyhow::Result<()> {
    let (cache, url) = (assignment.cache()?.build(), &assignment.database_url);
    match assignment.plan.strategy {
        Strategy::Cdc => {
            Cdc::new(cache, url, CDC_CONFIG.parse()?)?
                .run(pending::<()>())
                .await?
        }
        _ => {
            Relay::new(cache, PgPool::connect(url).await?)
                .run(pending())
                .await?
        }
    }
    Ok(())
}
