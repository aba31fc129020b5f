//! `greet listen NAME [PEER...]` answers each caller. `greet dial NAME TEXT` calls, and prints the answer.

use std::{
    env,
    io::{self, Write},
    net::Shutdown,
    process::ExitCode,
};

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["listen", name, allow @ ..] => listen(name, allow),
        ["dial", name, text] => dial(name, text),
        _ => Err(io::Error::other("usage: greet listen NAME [PEER...] | greet dial NAME TEXT")),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("greet: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn listen(name: &str, allow: &[&str]) -> io::Result<()> {
    let listener = tcx_channel::listen(name, allow)?;
    println!("listening as {name}");
    loop {
        let (mut stream, peer) = listener.accept()?;
        let answer = io::read_to_string(&stream)
            .and_then(|text| write!(stream, "Rust heard {text} from {}", peer.owner));
        if let Err(error) = answer {
            eprintln!("greet: {}: {error}", peer.id);
        }
    }
}

fn dial(name: &str, text: &str) -> io::Result<()> {
    let (mut stream, peer) = tcx_channel::dial(name)?;
    stream.write_all(text.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    println!("{}, says {}", io::read_to_string(stream)?, peer.id);
    Ok(())
}
