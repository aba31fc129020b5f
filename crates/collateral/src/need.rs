//! The items of collateral, and their names.

use std::{fmt, str::FromStr};

use tcx_evidence::{
    Evidence, Format,
    snp::{self, Product, Report, Signer, Tcb},
    tdx,
};
use tcx_pki::{Refusal, Result, refusal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    /// `amd/PRODUCT/vcek` or `…/vlek`: the ASK or ASVK, the ARK and the CRL.
    AmdChain(Product, Signer),
    /// `amd/PRODUCT/vcek/CHIP/TCB`.
    Vcek(Product, Vec<u8>, Tcb),
    /// `intel/FMSPC/platform` or `…/processor`.
    Intel([u8; 6], &'static str),
}

impl Need {
    /// What `evidence` lacks. A version 2 report names no product and a masked one no chip, so
    /// those two come from its host.
    pub fn of(
        evidence: &Evidence,
        product: Option<Product>,
        chip_id: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Vec<Self>> {
        if evidence.format == Format::Tdx {
            return tdx::collateral_for(&evidence.report).map(|(fmspc, ca)| vec![Self::Intel(fmspc, ca)]);
        }
        let report = Report::parse(&evidence.report)?;
        let product = report.cpu().map_or(product, |(family, model)| Product::of(family, model));
        let product = product.ok_or_else(|| {
            refusal!(Unsupported, "the report does not say that it is from a Milan, a Genoa or a Turin")
        })?;
        let mut needs = vec![Self::AmdChain(product, report.signer()?)];
        if report.signer()? == Signer::Vcek && !evidence.certificates.iter().any(|der| snp::is_leaf(der)) {
            let mut chip = report.chip_id().map_or_else(chip_id, |id| Ok(id.into()))?;
            chip.resize(product.hardware_id_length(), 0);
            needs.push(Self::Vcek(product, chip, report.tcb(product)));
        }
        Ok(needs)
    }

    /// What a VCEK stands on.
    pub fn chain(&self) -> Option<Self> {
        if let Self::Vcek(product, ..) = self { Some(Self::AmdChain(*product, Signer::Vcek)) } else { None }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AmdChain(product, signer) => write!(f, "amd/{product}/{}", signer.name().to_lowercase()),
            Self::Vcek(product, chip, tcb) => write!(f, "amd/{product}/vcek/{}/{tcb}", hex::encode(chip)),
            Self::Intel(fmspc, ca) => write!(f, "intel/{}/{ca}", hex::encode(fmspc)),
        }
    }
}

impl FromStr for Need {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let bad = || {
            refusal!(
                Malformed,
                "{text:?} does not name collateral; copy the name, which begins with amd/ or intel/, from the host's message"
            )
        };
        Ok(match text.split('/').collect::<Vec<_>>()[..] {
            ["amd", product, "vcek"] => Self::AmdChain(product.parse()?, Signer::Vcek),
            ["amd", product, "vlek"] => Self::AmdChain(product.parse()?, Signer::Vlek),
            ["amd", product, "vcek", chip, tcb] => {
                let product: Product = product.parse()?;
                Self::Vcek(
                    product,
                    hex::decode(chip)
                        .ok()
                        .filter(|chip| chip.len() == product.hardware_id_length())
                        .ok_or_else(bad)?,
                    tcb.parse()?,
                )
            }
            ["intel", fmspc, ca] => Self::Intel(
                hex::FromHex::from_hex(fmspc).map_err(|_| bad())?,
                ["platform", "processor"].into_iter().find(|known| *known == ca).ok_or_else(bad)?,
            ),
            _ => return Err(bad()),
        })
    }
}
