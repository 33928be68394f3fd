//! The replication connection's socket, under the same TLS settings that sqlx takes from the URL.
//!
//! sqlx's own TLS code is public only in `sqlx-core`, which is exempt from semver. Using it would
//! hold the application to one patch release of sqlx.

use std::io;
use std::sync::Arc;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use url::Url;

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for S {}

/// The settings that sqlx has no getters for, after it has applied `PG*` variables and `.pgpass`.
pub(super) struct UrlSettings(Url);

impl UrlSettings {
    pub fn of(options: &PgConnectOptions) -> Self {
        // sqlx panics on a user or host that makes no URL, such as a socket's directory.
        Self(options.clone().username("user").host("host").to_url_lossy())
    }

    pub fn password(&self) -> Vec<u8> {
        percent_encoding::percent_decode_str(self.0.password().unwrap_or_default()).collect()
    }

    fn setting(&self, name: &str) -> Option<String> {
        let found = self.0.query_pairs().find(|(key, _)| key == name);
        found.map(|(_, value)| value.into_owned())
    }

    fn pem(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let read = |value: String| match value.strip_prefix("file: ") {
            Some(path) => std::fs::read(path),
            None => Ok(value.into_bytes()),
        };
        self.setting(name).map(read).transpose()
    }
}

pub(super) async fn connect(options: &PgConnectOptions) -> io::Result<Box<dyn Socket>> {
    let port = options.get_port();
    let host = options.get_host().trim_matches(['[', ']']);
    #[cfg(unix)]
    if let Some(directory) =
        (options.get_socket().cloned()).or_else(|| host.starts_with('/').then(|| host.into()))
    {
        let path = directory.join(format!(".s.PGSQL.{port}"));
        return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
    }
    let settings = UrlSettings::of(options);
    let address = settings.setting("hostaddr");
    let mut socket = TcpStream::connect((address.as_deref().unwrap_or(host), port)).await?;
    socket.set_nodelay(true)?;

    let mode = options.get_ssl_mode();
    if matches!(mode, PgSslMode::Disable | PgSslMode::Allow) {
        return Ok(Box::new(socket));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match (socket.read_u8().await?, mode) {
        (b'S', _) => {}
        (b'N', PgSslMode::Prefer) => return Ok(Box::new(socket)),
        _ => return Err(io::Error::other("the server does not offer TLS")),
    }
    let config = tls_config(mode, &settings).map_err(io::Error::other)?;
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let connector = TlsConnector::from(Arc::new(config));
    Ok(Box::new(connector.connect(name, socket).await?))
}

fn tls_config(
    mode: PgSslMode,
    settings: &UrlSettings,
) -> Result<ClientConfig, Box<dyn std::error::Error + Send + Sync>> {
    let provider = crate::tls::provider();
    let mut roots = RootCertStore::from_iter(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    for root in CertificateDer::pem_slice_iter(&settings.pem("sslrootcert")?.unwrap_or_default()) {
        roots.add(root?)?;
    }
    let full =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { mode, full }));
    let Some((chain, key)) = settings.pem("sslcert")?.zip(settings.pem("sslkey")?) else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
    Ok(builder.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(&key)?)?)
}

/// Checks as much of a certificate as `sslmode` asks for.
#[derive(Debug)]
struct Verifier {
    mode: PgSslMode,
    full: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let verdict = self
            .full
            .verify_server_cert(certificate, chain, name, ocsp, now);
        match (self.mode, verdict) {
            (
                PgSslMode::VerifyCa,
                Err(rustls::Error::InvalidCertificate(
                    NotValidForName | NotValidForNameContext { .. },
                )),
            )
            | (PgSslMode::Prefer | PgSslMode::Require, _) => Ok(ServerCertVerified::assertion()),
            (_, verdict) => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.full
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.full
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.full.supported_verify_schemes()
    }
}
