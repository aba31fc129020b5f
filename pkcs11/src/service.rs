//! Requests to the key service. Each has a connection of its own, so a program may fork at any time.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
};

use cryptoki_sys::*;
use serde_json::Value;

use crate::Result;

const SOCKET: &str = "/run/tcx/api.sock";

#[derive(Clone, PartialEq)]
pub struct Key {
    pub name: String,
    /// Uncompressed. An AES key has none.
    pub point: Option<Vec<u8>>,
}

pub fn is_there() -> bool {
    keys().is_ok()
}

pub fn keys() -> Result<Vec<Key>> {
    json(&call("GET", "keys", &[])?)?.as_array().ok_or(CKR_DEVICE_ERROR)?.iter().map(key).collect()
}

pub fn generate(name: &str, kind: &str) -> Result<Key> {
    // It goes into the request's first line.
    let is_name =
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    crate::require(is_name, CKR_ATTRIBUTE_VALUE_INVALID)?;
    key(&json(&call("PUT", &format!("keys/{name}?type={kind}"), &[])?)?)
}

pub fn call(method: &str, route: &str, body: &[u8]) -> Result<Vec<u8>> {
    let exchange = || -> io::Result<Vec<u8>> {
        let head = format!("{method} /v1/{route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
        let (mut socket, mut response) = (UnixStream::connect(SOCKET)?, Vec::new());
        socket.write_all(&[head.as_bytes(), body].concat())?;
        socket.read_to_end(&mut response).map(|_| response)
    };
    let (bytes, mut headers) = (exchange().map_err(|_| CKR_DEVICE_ERROR)?, [httparse::EMPTY_HEADER; 8]);
    let mut response = httparse::Response::new(&mut headers);
    let Ok(httparse::Status::Complete(head)) = response.parse(&bytes) else { return Err(CKR_DEVICE_ERROR) };
    if response.code == Some(200) {
        return Ok(bytes[head..].into());
    }
    Err(match json(&bytes[head..])?["error"]["code"].as_str() {
        Some("not-found") => CKR_KEY_HANDLE_INVALID,
        Some("not-granted") => CKR_ACTION_PROHIBITED,
        Some("name-taken") => CKR_ATTRIBUTE_VALUE_INVALID,
        Some("unsupported") => CKR_KEY_TYPE_INCONSISTENT,
        Some("bad-signature") => CKR_ENCRYPTED_DATA_INVALID,
        Some("over-quota") => CKR_DEVICE_MEMORY,
        Some("malformed") => CKR_DATA_INVALID,
        _ => CKR_DEVICE_ERROR,
    })
}

fn json(bytes: &[u8]) -> Result<Value> {
    serde_json::from_slice(bytes).map_err(|_| CKR_DEVICE_ERROR)
}

fn key(json: &Value) -> Result<Key> {
    let point = json["point"].as_str().map(hex::decode).transpose().map_err(|_| CKR_DEVICE_ERROR)?;
    Ok(Key { name: json["name"].as_str().ok_or(CKR_DEVICE_ERROR)?.into(), point })
}
