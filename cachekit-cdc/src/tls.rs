//! The cryptography that both sources' TLS uses.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// The application's choice, or else ring.
#[allow(
    deprecated,
    reason = "ring is what sqlx and the Redis backend fall back to"
)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    let ring = || Arc::new(rustls::crypto::ring::default_provider());
    CryptoProvider::get_default().map_or_else(ring, Arc::clone)
}
