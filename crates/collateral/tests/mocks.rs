//! Fetching and keeping collateral, from stand-ins on loopback for AMD's and Intel's services.
#![cfg(test)]

#[path = "../../evidence/tests/evidence/vectors.rs"]
mod vectors;

use std::{
    collections::BTreeMap,
    fs,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tcx_collateral::{Bundle, Cache, Need, Vendors};
use tcx_evidence::{Acceptance, Evidence, Measurement, input, snp::Product};
use tcx_pki::{Code, Secret, Time};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

const NOW: Time = Time(2_000_000_000);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// The status line's end and the headers, and the body.
type Answer = (String, Vec<u8>);

#[derive(Clone)]
struct Mock {
    url: String,
    routes: Arc<Mutex<BTreeMap<String, Answer>>>,
    requests: Arc<Mutex<Vec<String>>>,
    dir: Arc<TempDir>,
}

impl Mock {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mock = Self {
            url,
            routes: Arc::default(),
            requests: Arc::default(),
            dir: Arc::new(tempfile::tempdir().unwrap()),
        };
        let (routes, requests) = (mock.routes.clone(), mock.requests.clone());
        tokio::spawn(async move {
            loop {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = String::new();
                while !head.ends_with("\r\n\r\n") {
                    stream.read_line(&mut head).await.unwrap();
                }
                let path = head.split(' ').nth(1).unwrap().to_owned();
                let (status, body) = routes
                    .lock()
                    .unwrap()
                    .get(&path)
                    .cloned()
                    .unwrap_or(("404 Not Found".into(), Vec::new()));
                requests.lock().unwrap().push(path);
                let head = format!(
                    "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                let _ = stream.write_all(&[head.as_bytes(), &body].concat()).await;
            }
        });
        mock
    }

    fn serve(&self, path: &str, status: &str, body: impl Into<Vec<u8>>) {
        self.routes.lock().unwrap().insert(path.into(), (status.into(), body.into()));
    }

    /// Since the last call.
    fn requests(&self) -> usize {
        self.requests.lock().unwrap().drain(..).count()
    }

    fn cache(&self) -> Cache {
        Cache::open(
            self.dir.path().join("cache.json"),
            None,
            Some(Vendors::new(&self.url, &self.url).unwrap()),
        )
        .unwrap()
    }

    /// A KDS with a Milan's chain, whose CRL lasts a week.
    async fn of_chain() -> (Self, Need) {
        let mock = Self::start().await;
        let evidence = tcx_sim::Chip::from_seed(&Secret::random())
            .launch(Measurement([0; 48]), [0; 32])
            .evidence(&[0; 64])
            .unwrap();
        let pem = |der: &Vec<u8>| {
            let base64 = tcx_pki::encoding::encode(der).replace('-', "+").replace('_', "/")
                + &"=".repeat(der.len().next_multiple_of(3) - der.len());
            format!("-----BEGIN CERTIFICATE-----\n{base64}\n-----END CERTIFICATE-----\n")
        };
        mock.serve(
            "/vcek/v1/Milan/cert_chain",
            "200 OK",
            evidence.certificates[1..].iter().map(pem).collect::<String>(),
        );
        mock.serve(CRL, "200 OK", tcx_sim::crl(NOW.plus(7 * DAY), false).unwrap());
        (mock, "amd/Milan/vcek".parse().unwrap())
    }
}

const CRL: &str = "/vcek/v1/Milan/crl";

#[tokio::test]
async fn a_hundred_starts_make_one_fetch_and_a_restart_none() {
    let (mock, need) = Mock::of_chain().await;
    let cache = mock.cache();
    futures_util::future::try_join_all((0..100).map(|_| cache.get(&need, NOW, false))).await.unwrap();
    assert_eq!(mock.requests(), 2);
    mock.cache().get(&need, NOW.plus(DAY / 2), false).await.unwrap();
    assert_eq!(mock.requests(), 0);

    fs::write(mock.dir.path().join("cache.json"), "damaged").unwrap();
    mock.cache().get(&need, NOW, false).await.unwrap();
    assert_eq!(mock.requests(), 2);
}

#[tokio::test]
async fn a_rate_limit_is_honoured_and_failures_back_off() {
    let (mock, need) = Mock::of_chain().await;
    let cache = mock.cache();
    let tries_at = async |seconds| {
        for _ in 0..100 {
            let refusal = cache.get(&need, Time(NOW.0 + seconds), false).await.unwrap_err();
            assert!(
                refusal.code == Code::MissingCollateral
                    && refusal.message.contains("tcx collateral amd/Milan/vcek"),
                "{refusal}"
            );
        }
        mock.requests() / 2
    };
    mock.serve(CRL, "429 Too Many Requests\r\nRetry-After: 120", "");
    assert_eq!([tries_at(0).await, tries_at(119).await], [1, 0]);
    mock.serve(CRL, "200 OK", "<html>Sign in to this network</html>");
    assert_eq!([tries_at(120).await, tries_at(141).await], [1, 0]);
    mock.serve(CRL, "200 OK", vec![0; 1 << 20]);
    assert_eq!([tries_at(142).await, tries_at(185).await], [1, 0]);
    mock.serve(CRL, "200 OK", tcx_sim::crl(NOW, false).unwrap());
    assert_eq!([tries_at(186).await, tries_at(187).await], [1, 0]);
}

#[tokio::test]
async fn it_is_refreshed_daily_and_outlasts_an_outage_until_it_ends() {
    let (mock, need) = Mock::of_chain().await;
    let cache = mock.cache();
    let fetched = async |days| cache.get(&need, NOW.plus(days * DAY), true).await.map(|item| item.fetched);
    assert!(fetched(0).await.is_err());
    assert_eq!(mock.requests(), 0);
    cache.get(&need, NOW, false).await.unwrap();
    assert_eq!(fetched(1).await, Ok(NOW.plus(DAY)));
    mock.serve(CRL, "503 Service Unavailable", "");
    assert_eq!(fetched(6).await, Ok(NOW.plus(DAY)));
    assert!(fetched(7).await.unwrap_err().message.contains("503"));
}

#[tokio::test]
async fn a_bundle_serves_a_host_with_no_network_and_can_be_replaced() {
    let (mock, need) = Mock::of_chain().await;
    let (path, mut bundle) = (mock.dir.path().join("bundle.json"), Bundle::default());
    let open = || Cache::open(mock.dir.path().join("cache.json"), Some(path.clone()), None);
    assert!(open().err().unwrap().message.contains("bundle.json"));
    fs::write(&path, serde_json::to_vec(&bundle).unwrap()).unwrap();
    let cache = open().unwrap();
    assert!(cache.get(&need, NOW, false).await.unwrap_err().message.contains("set to fetch none"));

    bundle.items.insert(
        need.to_string(),
        Vendors::new(&mock.url, &mock.url).unwrap().fetch(&need, NOW).await.unwrap(),
    );
    fs::write(&path, serde_json::to_vec(&bundle).unwrap()).unwrap();
    cache.get(&need, NOW.plus(3 * DAY), true).await.unwrap();
}

#[test]
fn a_name_cannot_lead_to_another_path() {
    for name in [
        "amd/Venice/vcek",
        "amd/Turin/vcek/../snp=1",
        "amd/Turin/vcek/00/snp=1",
        "intel/00/platform",
        "intel/00806f050000/x&y",
        "",
    ] {
        assert!(name.parse::<Need>().is_err(), "{name}");
    }
}

fn bare(dir: &Path, name: &str) -> (Evidence, serde_json::Value, Time) {
    let expected = vectors::json(dir.join("expected.json"));
    let at = Time(expected["valid_at_unix"].as_u64().unwrap());
    (input::evidence(&fs::read(dir.join(name)).unwrap()).unwrap(), expected, at)
}

#[tokio::test]
async fn a_real_reports_vcek_is_found_by_its_chip_and_firmware() {
    for dir in vectors::entries("snp").into_iter().filter(|dir| dir.join("vcek.der").exists()) {
        let (mock, (mut evidence, expected, at)) = (Mock::start().await, bare(&dir, "report.bin"));
        let (product, level) = (expected["product"].as_str().unwrap(), |part: &str| {
            format!("{:02}", expected["reported_tcb"][part].as_u64().unwrap())
        });
        let chip = expected["chip_id"].as_str().unwrap();
        let (chip, fmc) = if product == "Turin" {
            (&chip[..16], format!("fmcSPL={}&", level("fmc")))
        } else {
            (chip, String::new())
        };
        let levels = format!(
            "{fmc}blSPL={}&teeSPL={}&snpSPL={}&ucodeSPL={}",
            level("bootloader"),
            level("tee"),
            level("snp"),
            level("microcode")
        );
        mock.serve(
            &format!("/vcek/v1/{product}/{chip}?{levels}"),
            "200 OK",
            fs::read(dir.join("vcek.der")).unwrap(),
        );

        let needs = |evidence: &Evidence| {
            Need::of(evidence, Some(Product::Milan), || {
                Ok(hex::decode(expected["chip_id"].as_str().unwrap()).unwrap())
            })
            .unwrap()
        };
        let [chain, vcek] = &needs(&evidence)[..] else { panic!("two items are needed") };
        assert_eq!((vcek.chain().as_ref(), &vcek.to_string().parse().unwrap()), (Some(chain), vcek));
        let mut masked = evidence.clone();
        masked.report[tcx_evidence::snp::CHIP_ID].fill(0);
        assert_eq!(needs(&masked), needs(&evidence));

        mock.cache().get(vcek, at, false).await.unwrap().add_to(&mut evidence);
        Acceptance { allow_debug: true, ..Acceptance::for_inspection() }
            .appraise(&evidence, at)
            .accepted()
            .unwrap();
        assert_eq!(needs(&evidence).len(), 1);
        mock.cache().get(vcek, at.plus(100 * DAY), false).await.unwrap();
        assert_eq!(mock.requests(), 1);
    }
}

#[tokio::test]
async fn a_real_quotes_collateral_comes_whole_from_a_pccs() {
    for dir in vectors::entries("tdx") {
        let (mock, (mut evidence, expected, at)) = (Mock::start().await, bare(&dir, "quote.bin"));
        let collateral = vectors::json(dir.join("collateral.json"));
        let text = |name: &str| collateral[name].as_str().unwrap();
        let ok = |header, name| {
            format!("200 OK\r\n{header}: {}", utf8_percent_encode(text(name), NON_ALPHANUMERIC))
        };
        let signed = |key, name: &str| {
            format!(r#"{{"{key}":{},"signature":"{}"}}"#, text(name), text(&format!("{name}_signature")))
        };
        let fmspc = expected["fmspc"].as_str().unwrap().to_uppercase();
        mock.serve(
            &format!("/tdx/certification/v4/tcb?fmspc={fmspc}"),
            &ok("TCB-Info-Issuer-Chain", "tcb_info_issuer_chain"),
            signed("tcbInfo", "tcb_info"),
        );
        let qe = ok("SGX-Enclave-Identity-Issuer-Chain", "qe_identity_issuer_chain");
        mock.serve(
            "/tdx/certification/v4/qe/identity?update=standard",
            &qe,
            signed("enclaveIdentity", "qe_identity"),
        );
        let crl = ok("SGX-PCK-CRL-Issuer-Chain", "pck_crl_issuer_chain");
        mock.serve(
            "/sgx/certification/v4/pckcrl?ca=platform&encoding=der",
            &crl,
            hex::decode(text("pck_crl")).unwrap(),
        );
        mock.serve("/sgx/certification/v4/rootcacrl", "200 OK", text("root_ca_crl"));

        let [need] = &Need::of(&evidence, None, || unreachable!()).unwrap()[..] else {
            panic!("one item is needed")
        };
        let item = mock.cache().get(need, at, false).await.unwrap();
        item.add_to(&mut evidence);
        assert_eq!(item.expires.to_string(), expected["collateral_not_after"]);
        assert_eq!(Acceptance::default().appraise(&evidence, at).tcb_status.unwrap(), expected["tcb_status"]);
    }
}
