//! Reads a URL as sqlx does, so that one `DATABASE_URL` serves both the service and CDC.

use std::path::PathBuf;
use std::sync::Arc;

use mysql_async::{ClientIdentity, Conn, DriverError, Opts, OptsBuilder, SslOpts};
use url::Url;

use crate::error::Error;

/// The protocol's own limit. One event holds at least one whole row.
const MAX_PACKET: usize = 1 << 30;

#[derive(Clone)]
pub(crate) struct Address {
    options: Opts,
    may_be_plain: bool,
}

impl Address {
    pub fn new(url: &Url) -> Result<Self, Error> {
        let setting = |names: &[&str]| {
            let found = url.query_pairs().filter(|(key, _)| names.contains(&&**key));
            found.last().map(|(_, value)| value.into_owned())
        };
        let file = |names: &[&str]| setting(names).map(|path| PathBuf::from(path).into());
        let identity = file(&["sslcert", "ssl-cert"]).zip(file(&["sslkey", "ssl-key"]));
        let tls = SslOpts::default()
            .with_root_certs(file(&["sslca", "ssl-ca"]).into_iter().collect())
            .with_client_identity(identity.map(|(chain, key)| ClientIdentity::new(chain, key)));
        let mode = setting(&["sslmode", "ssl-mode"]).map(|mode| mode.to_ascii_lowercase());
        let mode = mode.as_deref().unwrap_or("preferred");
        let socket = setting(&["socket"]);
        let tls = match mode {
            "disabled" => None,
            "preferred" | "required" => Some(
                tls.with_danger_accept_invalid_certs(true)
                    .with_danger_skip_domain_validation(true),
            ),
            "verify_ca" => Some(tls.with_danger_skip_domain_validation(true)),
            "verify_identity" => Some(tls),
            _ => {
                let modes = "disabled, preferred, required, verify_ca or verify_identity";
                return Err(Error::Url(format!("ssl-mode must be {modes}")));
            }
        };
        let decoded = |text: &str| {
            let text = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
            (!text.is_empty()).then(|| text.into_owned())
        };
        let host = url.host_str().unwrap_or("localhost");
        let options = OptsBuilder::default()
            .ip_or_hostname(host.trim_matches(['[', ']']))
            .tcp_port(url.port().unwrap_or(3306))
            .user(decoded(url.username()).or(Some("root".into())))
            .pass(url.password().and_then(decoded))
            .db_name(decoded(url.path().trim_start_matches('/')))
            .ssl_opts(tls.filter(|_| socket.is_none()))
            .socket(socket)
            .prefer_socket(false)
            .max_allowed_packet(Some(MAX_PACKET));
        Ok(Self {
            options: options.into(),
            may_be_plain: mode == "preferred",
        })
    }

    pub fn database(&self) -> Option<&str> {
        self.options.db_name()
    }

    pub async fn connect(&self) -> Result<Conn, Error> {
        use mysql_async::Error::Driver;
        if self.options.ssl_opts().is_some() {
            // The driver takes the process's default, and panics if a build has two to pick from.
            let _ = Arc::unwrap_or_clone(crate::tls::provider()).install_default();
        }
        match Conn::new(self.options.clone()).await {
            Err(Driver(DriverError::NoClientSslFlagFromServer)) if self.may_be_plain => {
                let plain = OptsBuilder::from_opts(self.options.clone()).ssl_opts(None);
                Ok(Conn::new(plain).await?)
            }
            Err(Driver(DriverError::NoClientSslFlagFromServer)) => {
                Err(Error::Refused("the server does not offer TLS".into()))
            }
            result => Ok(result?),
        }
    }
}
