//! The replication connection, which sqlx cannot make.
//!
//! Polling the slot through SQL needs none, but each poll decodes the WAL again from the slot's
//! restart point, and on a busy server that alone takes longer than the lag may be.
//!
//! `pgwire-replication` 0.5 always asks for pgoutput's `messages` option, which Postgres 13
//! refuses. Its TLS, like that of `pg_walstream` 0.10, turns on rustls's aws-lc-rs beside ring, and
//! with both on, an application's `ClientConfig::builder()` panics.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::{ErrorField, ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::transport::{self, Socket, UrlSettings};
use super::{APPLICATION_NAME, Postgres, server_error};
use crate::error::Error;

const READ_SIZE: usize = 64 * 1024;
const COPY_BOTH_RESPONSE: u8 = b'W';
/// The errors that would come again at the same place in the slot: its publication did not exist
/// at the time, or a row holds a character that UTF-8 lacks.
const UNDECODABLE: [&str; 2] = ["42704", "22P05"];

pub(crate) enum Frame {
    /// One pgoutput message.
    Data(Bytes),
    /// The server has sent everything that was committed before this position.
    Keepalive(u64),
    /// The server cannot read the slot past this point, for this reason.
    Undecodable(Error),
}

pub(super) struct Stream {
    socket: Box<dyn Socket>,
    input: BytesMut,
    output: BytesMut,
}

impl Stream {
    pub async fn connect(source: &Postgres, has_encoding: bool) -> Result<Self, Error> {
        let options = &source.address.0;
        let mut stream = Self {
            socket: transport::connect(options).await?,
            input: BytesMut::new(),
            output: BytesMut::new(),
        };
        let parameters = [
            ("user", options.get_username()),
            ("database", &source.database),
            ("options", options.get_options().unwrap_or_default()),
            ("replication", "database"),
            ("application_name", APPLICATION_NAME),
            // Converting from SQL_ASCII would stop the stream for good at the first stray byte.
            (
                "client_encoding",
                if has_encoding { "UTF8" } else { "SQL_ASCII" },
            ),
            ("DateStyle", "ISO"),
            ("TimeZone", "UTC"),
            ("bytea_output", "hex"),
            ("wal_sender_timeout", "30s"),
        ];
        frontend::startup_message(parameters, &mut stream.output)?;
        let password = UrlSettings::of(options).password();
        stream.log_in(options.get_username(), &password).await?;
        Ok(stream)
    }

    /// Starts at the slot's own position.
    pub async fn start(&mut self, slot: &str) -> Result<(), Error> {
        let start = format!(
            "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{slot}')"
        );
        frontend::query(&start, &mut self.output)?;
        self.flush().await?;
        while let Some(message) = self.read().await? {
            if let Message::ErrorResponse(body) = message {
                return Err(error_of(&body));
            }
        }
        Ok(())
    }

    async fn log_in(&mut self, user: &str, password: &[u8]) -> Result<(), Error> {
        let mut scram = sasl::ScramSha256::new(password, sasl::ChannelBinding::unsupported());
        loop {
            self.flush().await?;
            let message = self.read().await?;
            let output = &mut self.output;
            match message {
                Some(Message::AuthenticationCleartextPassword) => {
                    frontend::password_message(password, output)?;
                }
                Some(Message::AuthenticationMd5Password(body)) => {
                    let hash = md5_hash(user.as_bytes(), password, body.salt());
                    frontend::password_message(hash.as_bytes(), output)?;
                }
                Some(Message::AuthenticationSasl(_)) => {
                    frontend::sasl_initial_response(sasl::SCRAM_SHA_256, scram.message(), output)?;
                }
                Some(Message::AuthenticationSaslContinue(body)) => {
                    scram.update(body.data())?;
                    frontend::sasl_response(scram.message(), output)?;
                }
                Some(Message::AuthenticationSaslFinal(body)) => scram.finish(body.data())?,
                Some(Message::ErrorResponse(body)) => return Err(error_of(&body)),
                Some(Message::ReadyForQuery(_)) => return Ok(()),
                _ => {}
            }
        }
    }

    /// Nothing is lost if the future is dropped.
    pub async fn receive(&mut self) -> Result<Frame, Error> {
        loop {
            match self.read().await? {
                Some(Message::CopyData(body)) => {
                    let frame = Frame::parse(body.into_bytes());
                    return frame.ok_or_else(|| Error::unavailable("it sent an unreadable frame"));
                }
                Some(Message::ErrorResponse(body))
                    if UNDECODABLE.contains(&&*field(&body, b'C')) =>
                {
                    return Ok(Frame::Undecodable(error_of(&body)));
                }
                Some(Message::ErrorResponse(body)) => return Err(error_of(&body)),
                Some(Message::CopyDone | Message::CommandComplete(_)) => {
                    return Err(Error::unavailable("it is shutting down"));
                }
                _ => {}
            }
        }
    }

    /// Lets the slot move to `position`, and asks for a keepalive in return.
    pub async fn acknowledge(&mut self, position: u64) -> Result<(), Error> {
        let mut update = vec![b'r'];
        let (written, flushed, applied, clock) = (position, position, position, 0);
        for field in [written, flushed, applied, clock] {
            update.put_u64(field);
        }
        update.put_u8(1);
        frontend::CopyData::new(update.as_slice())?.write(&mut self.output);
        Ok(self.flush().await?)
    }

    /// Waits for the server to hang up, by when it has taken the last position and freed the slot.
    pub async fn close(mut self) -> io::Result<()> {
        frontend::terminate(&mut self.output);
        self.flush().await?;
        tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await?;
        Ok(())
    }

    /// The next message, or `None` for the one that begins the stream, which the parser lacks.
    async fn read(&mut self) -> io::Result<Option<Message>> {
        loop {
            if let Some(header) = Header::parse(&self.input)?
                && let length = 1 + header.len() as usize
                && self.input.len() >= length
            {
                if header.tag() != COPY_BOTH_RESPONSE {
                    return Message::parse(&mut self.input);
                }
                self.input.advance(length);
                return Ok(None);
            }
            self.input.reserve(READ_SIZE);
            if self.socket.read_buf(&mut self.input).await? == 0 {
                return Err(io::Error::other("it closed the replication connection"));
            }
        }
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all_buf(&mut self.output).await?;
        self.socket.flush().await
    }
}

impl Frame {
    fn parse(mut bytes: Bytes) -> Option<Self> {
        /// Two positions and a time.
        const DATA_HEADER: usize = 24;
        match bytes.try_get_u8().ok()? {
            b'w' if bytes.len() > DATA_HEADER => Some(Self::Data(bytes.split_off(DATA_HEADER))),
            b'k' => bytes.try_get_u64().ok().map(Self::Keepalive),
            _ => None,
        }
    }
}

/// One field of an error: `C` is its SQLSTATE, and `M` its message.
fn field(body: &ErrorResponseBody, name: u8) -> String {
    let found = body.fields().find(|field| Ok(field.type_() == name));
    let text = |field: ErrorField| String::from_utf8_lossy(field.value_bytes()).into_owned();
    found.ok().flatten().map(text).unwrap_or_default()
}

fn error_of(body: &ErrorResponseBody) -> Error {
    server_error(&field(body, b'C'), &field(body, b'M'))
}
