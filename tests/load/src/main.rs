//! What `tests/bench` runs where no other program will do. Each load prints its operations a second.

mod attest;
mod connections;
mod fleet;

use std::{
    env, fs,
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use tcx_evidence::Measurement;
use tcx_pki::Secret;

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["syscall"] => repeat(|| {
            (0..1000).for_each(|_| _ = rustix::process::getppid());
            Ok(1000)
        }),
        ["api", route, body] => api(route, &fs::read(body)?),
        ["layer", plain, sealed, device] => layer(plain, sealed, device),
        ["listen", name, port] => connections::listen(name, port.parse()?),
        ["channel", name] => connections::dial_channels(name),
        ["tls", address] => connections::dial_tls(address),
        ["attest", state, firmware, domain] => attest::run(state.as_ref(), firmware, domain.parse()?),
        ["fleet", token, count, measurement, directory] => fleet::run(
            &token.parse()?,
            count.parse()?,
            Measurement(hex::FromHex::from_hex(measurement)?),
            directory.as_ref(),
        ),
        _ => bail!("tests/bench runs this program"),
    }
}

const DURATION: Duration = Duration::from_secs(2);

/// `work` says how many operations it did. The first is not counted.
fn repeat(mut work: impl FnMut() -> Result<u32>) -> Result<()> {
    work()?;
    let (began, mut count) = (Instant::now(), 0.0);
    while began.elapsed() < DURATION {
        count += f64::from(work()?);
    }
    println!("{}", count / began.elapsed().as_secs_f64());
    Ok(())
}

/// One of the key service's routes, with a connection for each request, as the PKCS#11 module makes.
fn api(route: &str, body: &[u8]) -> Result<()> {
    let head = format!("POST /v1/{route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
    repeat(|| {
        let (mut socket, mut status) =
            (BufReader::new(UnixStream::connect("/run/tcx/api.sock")?), String::new());
        socket.get_mut().write_all(&[head.as_bytes(), body].concat())?;
        socket.read_line(&mut status)?;
        ensure!(status.contains(" 200 "), "{route}: {status}");
        socket.read_to_end(&mut Vec::new())?;
        Ok(1)
    })
}

/// Seals a file system, and prints the commands that open it from `device` as the agent would.
fn layer(plain: &str, sealed: &str, device: &str) -> Result<()> {
    let key = Secret::random();
    let (layer, disk) = tcx_layer::block::build(&fs::read(plain)?, Some(&key))?;
    fs::write(sealed, disk)?;
    for table in layer.tables("layer", device, Some(&key))? {
        let (name, sectors, target, parameters) =
            (&table.name, table.sectors, table.target, &*table.parameters);
        println!("dmsetup create --readonly {name} --table '0 {sectors} {target} {parameters}'");
    }
    Ok(())
}
