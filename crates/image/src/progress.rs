//! Telling the caller how far a seal has come.

use std::{
    io::{self, Read},
    sync::Arc,
};

/// Receives reports, from any thread.
pub trait Progress: Send + Sync {
    /// A stage of `total` units begins, and the one before is over.
    fn begin(&self, stage: Stage, total: u64);
    fn advance(&self, units: u64);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Finding the source's layers. Its length is not known.
    Reading,
    /// The units are bytes of the source's layers.
    Sealing,
    /// The units are bytes of the sealed image.
    Writing,
}

/// Reports nothing.
impl Progress for () {
    fn begin(&self, _: Stage, _: u64) {}
    fn advance(&self, _: u64) {}
}

/// A share of a stage, which a pass over some bytes uses up.
#[derive(Clone)]
pub(crate) struct Meter {
    progress: Arc<dyn Progress>,
    units: u64,
    bytes: u64,
}

impl Meter {
    pub fn new(progress: Arc<dyn Progress>, units: u64) -> Self {
        Self { progress, units, bytes: units }
    }

    pub fn silent() -> Self {
        Self::new(Arc::new(()), 0)
    }

    /// The same share, for a pass over `bytes`.
    pub fn over(&self, bytes: u64) -> Self {
        Self { bytes, ..self.clone() }
    }

    pub fn advance(&self, bytes: u64) {
        let units =
            u128::from(bytes.min(self.bytes)) * u128::from(self.units) / u128::from(self.bytes.max(1));
        self.progress.advance(units as u64);
    }

    pub fn reader<R: Read>(&self, inner: R) -> Metered<R> {
        Metered { inner, meter: self.clone() }
    }
}

pub(crate) struct Metered<R> {
    inner: R,
    meter: Meter,
}

impl<R: Read> Read for Metered<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).inspect(|&count| self.meter.advance(count as u64))
    }
}
