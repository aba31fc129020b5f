//! AMD's key distribution service, and Intel's provisioning certification service or a cache of it.

use std::time::Duration;

use percent_encoding::percent_decode;
use reqwest::{Client, StatusCode, header::HeaderMap};
use serde_json::value::RawValue;
use tcx_evidence::{
    input::{self, ders},
    snp::{self, Product, Tcb},
    tdx::Collateral,
};
use tcx_pki::{Result, Time, encoding::to_json, refusal, require};

use crate::{Item, Need};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER: usize = 128 << 10;
const INTELS_ROOT_CRL: &str = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der";

pub struct Vendors {
    client: Client,
    kds: String,
    pcs: String,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub reason: String,
    /// How long the service asked to be left alone.
    pub retry_after: Option<Duration>,
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        Self { reason: causes.map(ToString::to_string).collect::<Vec<_>>().join(": "), retry_after: None }
    }
}

impl Vendors {
    pub const KDS: &str = "https://kdsintf.amd.com";
    pub const PCS: &str = "https://api.trustedservices.intel.com";

    /// A `pcs` other than Intel's own is taken for a PCCS.
    #[allow(deprecated, reason = "ring is the workspace's one provider")]
    pub fn new(kds: &str, pcs: &str) -> Result<Self> {
        for url in [kds, pcs] {
            let is_http = reqwest::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
            require!(
                is_http,
                Malformed,
                "{url:?} is not a service's address; write one such as https://pccs.example:8081"
            );
        }
        // An error means that there is a provider already.
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder().timeout(TIMEOUT).build().map_err(|e| {
            let cause = std::error::Error::source(&e).unwrap_or(&e);
            refusal!(Internal, "cannot make an HTTP client: {cause}; install the system's ca-certificates")
        })?;
        // Intel's own configuration files give a PCCS with this path.
        let pcs = pcs.trim_end_matches('/').trim_end_matches("/sgx/certification/v4");
        Ok(Self { client, kds: kds.trim_end_matches('/').into(), pcs: pcs.into() })
    }

    /// What comes back is checked for its shape, so that a proxy's error page is not kept.
    pub async fn fetch(&self, need: &Need, now: Time) -> Result<Item, Failure> {
        match need {
            Need::AmdChain(product, signer) => {
                let base = format!("{}/{}/v1/{product}", self.kds, signer.name().to_lowercase());
                let certificates = ders(&self.get(&format!("{base}/cert_chain")).await?.1);
                require!(
                    certificates.len() == 2,
                    Unavailable,
                    "{base}/cert_chain did not give two certificates"
                );
                let collateral = self.get(&format!("{base}/crl")).await?.1;
                Ok(Item { certificates, expires: snp::crl_expiry(&collateral)?, collateral, fetched: now })
            }
            Need::Vcek(product, chip, Tcb { fmc, bootloader, tee, snp, microcode }) => {
                let fmc =
                    if *product == Product::Turin { format!("fmcSPL={fmc:02}&") } else { String::new() };
                let levels = format!(
                    "{fmc}blSPL={bootloader:02}&teeSPL={tee:02}&snpSPL={snp:02}&ucodeSPL={microcode:02}"
                );
                let vcek = self
                    .get(&format!("{}/vcek/v1/{product}/{}?{levels}", self.kds, hex::encode(chip)))
                    .await?
                    .1;
                Ok(Item {
                    expires: snp::leaf_expiry(&vcek)?,
                    certificates: vec![vcek],
                    collateral: Vec::new(),
                    fetched: now,
                })
            }
            Need::Intel(fmspc, ca) => self.intel(&hex::encode_upper(fmspc), ca, now).await,
        }
    }

    async fn intel(&self, fmspc: &str, ca: &str, now: Time) -> Result<Item, Failure> {
        let url = |kind, rest: &str| format!("{}/{kind}/certification/v4/{rest}", self.pcs);
        let (tcb_headers, tcb) = self.get(&url("tdx", &format!("tcb?fmspc={fmspc}"))).await?;
        let (qe_headers, qe) = self.get(&url("tdx", "qe/identity?update=standard")).await?;
        let (crl_headers, pck_crl) = self.get(&url("sgx", &format!("pckcrl?ca={ca}&encoding=der"))).await?;
        let root_crl = self
            .get(&if self.pcs == Self::PCS { INTELS_ROOT_CRL.into() } else { url("sgx", "rootcacrl") })
            .await?
            .1;

        // A PCCS gives the root's CRL in hex.
        let root_ca_crl = str::from_utf8(&root_crl).ok().and_then(input::hex).unwrap_or(root_crl);
        let ((tcb_info, tcb_info_signature, tcb_ends), (qe_identity, qe_identity_signature, qe_ends)) =
            (signed(&tcb, "tcbInfo")?, signed(&qe, "enclaveIdentity")?);
        let expires =
            tcb_ends.min(qe_ends).min(snp::crl_expiry(&pck_crl)?).min(snp::crl_expiry(&root_ca_crl)?);
        let collateral = Collateral {
            tcb_info_issuer_chain: chain(&tcb_headers, "TCB-Info-Issuer-Chain")?,
            qe_identity_issuer_chain: chain(&qe_headers, "Enclave-Identity-Issuer-Chain")?,
            pck_crl_issuer_chain: chain(&crl_headers, "PCK-CRL-Issuer-Chain")?,
            root_ca_crl,
            pck_crl,
            tcb_info,
            tcb_info_signature,
            qe_identity,
            qe_identity_signature,
            pck_certificate_chain: None,
        };
        Ok(Item { certificates: Vec::new(), collateral: to_json(&collateral)?, fetched: now, expires })
    }

    async fn get(&self, url: &str) -> Result<(HeaderMap, Vec<u8>), Failure> {
        let mut response = self.client.get(url).send().await?;
        let (status, headers) = (response.status(), response.headers().clone());
        if status != StatusCode::OK {
            let retry_after = headers
                .get("retry-after")
                .and_then(|value| value.to_str().ok()?.trim().parse().ok())
                .map(Duration::from_secs);
            return Err(Failure { reason: format!("{url} answered {status}"), retry_after });
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend(chunk);
            require!(body.len() <= MAX_ANSWER, Unavailable, "the answer of {url} is too long");
        }
        Ok((headers, body))
    }
}

/// The exact text that Intel signed, its signature, and its end.
fn signed(answer: &[u8], name: &str) -> Result<(String, Vec<u8>, Time)> {
    let read = || {
        let fields: std::collections::BTreeMap<&str, &RawValue> = serde_json::from_slice(answer).ok()?;
        let text = fields.get(name)?.get();
        let signature =
            hex::decode(serde_json::from_str::<&str>(fields.get("signature")?.get()).ok()?).ok()?;
        let ends = humantime::parse_rfc3339(
            serde_json::from_str::<serde_json::Value>(text).ok()?["nextUpdate"].as_str()?,
        )
        .ok()?;
        Some((text.into(), signature, ends.into()))
    };
    read().ok_or_else(|| refusal!(Unavailable, "the service's answer is not a signed {name}"))
}

fn chain(headers: &HeaderMap, name: &str) -> Result<String> {
    let value = headers.get(name).or_else(|| headers.get(format!("SGX-{name}")));
    let value = value.ok_or_else(|| refusal!(Unavailable, "the service's answer has no {name}"))?;
    Ok(percent_decode(value.as_bytes()).decode_utf8_lossy().into())
}
