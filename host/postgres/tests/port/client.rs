//! A client that sends whatever it is told to, and sums up the answers as text.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, hmac, pbkdf2};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

pub struct Client {
    stream: BufReader<StreamOwned<ClientConnection, TcpStream>>,
    unsent: Vec<u8>,
    /// What a request to cancel must have.
    pub key: Vec<u8>,
}

impl Client {
    pub fn connect(address: &str, credentials: &Path, shows_certificate: bool) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(credentials.with_file_name("root.crt")).unwrap()).unwrap();
        #[allow(deprecated, reason = "the nodes use ring")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
        let config = config.with_root_certificates(roots);
        let config = if shows_certificate {
            let chain = vec![CertificateDer::from_pem_file(credentials).unwrap()];
            config.with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(credentials).unwrap()).unwrap()
        } else {
            config.with_no_client_auth()
        };
        let tls = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
        Self { stream: BufReader::new(StreamOwned::new(tls, socket(address))), unsent: Vec::new(), key: Vec::new() }
    }

    pub fn start_up(&mut self, user: &str) {
        self.raw(&sized(&[b"\0\x03\0\0user\0", user.as_bytes(), b"\0\0"].concat(), 4));
    }

    /// Gives the server's challenge without its nonce, and its answers to the proof.
    pub fn log_in(&mut self, user: &str, password: &str) -> (String, String) {
        self.start_up(user);
        self.receive().unwrap();
        self.send(b'p', &[&b"SCRAM-SHA-256\0"[..], &sized(b"n,,n=,r=abc", 0)].concat());
        let challenge = String::from_utf8(self.receive().unwrap().1.split_off(4)).unwrap();
        let (nonce, hashing) = challenge.split_once(',').unwrap();
        let (salt, iterations) = hashing[2..].split_once(",i=").unwrap();
        let (salt, mut salted) = (STANDARD.decode(salt).unwrap(), [0; 32]);
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            iterations.parse().unwrap(),
            &salt,
            password.as_bytes(),
            &mut salted,
        );
        let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
        let key = sign(&salted, "Client Key");
        let stored = digest::digest(&digest::SHA256, key.as_ref());
        let mask = sign(stored.as_ref(), &format!("n=,r=abc,{challenge},c=biws,{nonce}"));
        let proof: Vec<u8> = key.as_ref().iter().zip(mask.as_ref()).map(|(a, b)| a ^ b).collect();
        self.send(b'p', format!("c=biws,{nonce},p={}", STANDARD.encode(proof)).as_bytes());
        (hashing.into(), self.answers())
    }

    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.unsent.extend(bytes);
        self
    }

    pub fn send(&mut self, tag: u8, body: &[u8]) -> &mut Self {
        self.raw(&[tag]).raw(&sized(body, 4))
    }

    pub fn query(&mut self, text: &str) -> String {
        self.send(b'Q', format!("{text}\0").as_bytes()).answers()
    }

    pub fn parse(&mut self, name: &str, text: &str, types: &[u32]) -> &mut Self {
        let types: Vec<u8> = types.iter().flat_map(|oid| oid.to_be_bytes()).collect();
        self.send(
            b'P',
            &[format!("{name}\0{text}\0").as_bytes(), &(types.len() as u16 / 4).to_be_bytes(), &types].concat(),
        )
    }

    /// The parameters and the result are all text, or all binary.
    pub fn bind(&mut self, portal: &str, statement: &str, is_binary: bool, values: &[&[u8]]) -> &mut Self {
        let (names, format) = (format!("{portal}\0{statement}\0"), [0, 1, 0, is_binary.into()]);
        let cells: Vec<u8> = values.iter().flat_map(|value| sized(value, 0)).collect();
        self.send(b'B', &[names.as_bytes(), &format, &(values.len() as u16).to_be_bytes(), &cells, &format].concat())
    }

    pub fn execute(&mut self, portal: &str, rows: u32) -> &mut Self {
        self.send(b'E', &[portal.as_bytes(), b"\0", &rows.to_be_bytes()].concat())
    }

    pub fn sync(&mut self) -> String {
        self.send(b'S', b"").answers()
    }

    pub fn flush(&mut self) {
        let stream = self.stream.get_mut();
        // A server that has hung up has said why, which is read next.
        let _ = stream.write_all(&std::mem::take(&mut self.unsent)).and_then(|()| stream.flush());
    }

    /// The messages up to the next ReadyForQuery, or `closed`. Each is its type, with what matters of some.
    pub fn answers(&mut self) -> String {
        let mut all = Vec::new();
        while let Some((tag, body)) = self.receive() {
            let text = |bytes: &[u8]| bytes.escape_ascii().to_string();
            let detail = match tag {
                b'E' | b'N' => text(body.split(|byte| *byte == 0).find_map(|it| it.strip_prefix(b"C")).unwrap()),
                b'C' => text(&body[..body.len() - 1]),
                b'D' => text(&body[6..]),
                b'd' | b'Z' => text(&body),
                _ => String::new(),
            };
            all.push(format!("{}:{detail}", char::from(tag)).trim_end_matches(':').to_owned());
            match tag {
                b'K' => self.key = body,
                b'Z' => return all.join(" "),
                _ => {}
            }
        }
        all.push("closed".into());
        all.join(" ")
    }

    fn receive(&mut self) -> Option<(u8, Vec<u8>)> {
        self.flush();
        let mut head = [0; 5];
        let is_silent = |error: &std::io::Error| error.kind() == std::io::ErrorKind::WouldBlock;
        self.stream.read_exact(&mut head).inspect_err(|error| assert!(!is_silent(error), "no answer")).ok()?;
        let mut body = vec![0; u32::from_be_bytes(*head.last_chunk().unwrap()) as usize - 4];
        self.stream.read_exact(&mut body).unwrap();
        Some((head[0], body))
    }
}

pub fn socket(address: &str) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_nodelay(true).and_then(|()| socket.set_read_timeout(Some(Duration::from_secs(90)))).unwrap();
    socket
}

/// Bytes after their length, plus `more`.
pub fn sized(bytes: &[u8], more: u32) -> Vec<u8> {
    [&(bytes.len() as u32 + more).to_be_bytes(), bytes].concat()
}
