//! What earlier releases stored. `tests/samples/README.md` says what each sample holds.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tcx_client::{Deploy, HostIdentity, Identity, Login, export::Export};
use tcx_deploy::{MasterKey, Service, store::Sqlite};

use crate::world::{Database, Image, refused, serve};

/// Soon after the samples were made, so that their certificates never expire here.
fn then() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_800_000)
}

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../samples/domain").join(name)
}

async fn has_everything(service: Service) {
    let (alice, address) = (Identity::load(&sample("owner")).unwrap(), serve(service).await);
    let deploy = Deploy::connect(&address, &alice.credential).await.unwrap();
    assert_eq!(deploy.grants().await.unwrap().len(), 1);
    assert_eq!(
        deploy.secrets().await.unwrap().keys().map(|name| name.as_str()).collect::<Vec<_>>(),
        ["password"]
    );
    assert_eq!(deploy.volumes().await.unwrap()[0].name, "data");
    let events = deploy.events(&mut 0).await.unwrap();
    let kinds: Vec<_> = events.iter().map(|event| &*event.kind).take(4).collect();
    assert_eq!(kinds, ["enrol", "secret-set", "volume-created", "grant"]);
    let host = HostIdentity::load(&sample("host")).unwrap();
    assert_eq!(format!("{}.host", deploy.host_states().await.unwrap()[0].name), host.owner.name.as_str());
}

#[tokio::test]
async fn a_database_of_version_5_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    fs::copy(sample("deploy-5.db"), dir.path().join("db")).unwrap();
    let (store, master) =
        (Sqlite::open(&dir.path().join("db")).unwrap(), MasterKey::read(&sample("master.key")).unwrap());
    has_everything(Service::open(Arc::new(store), master, Arc::new(then)).unwrap()).await;
}

#[tokio::test]
async fn a_backup_of_version_1_opens_whole() {
    let (database, dir) = (Database::new().await, tempfile::tempdir().unwrap());
    let master = MasterKey::read(&sample("master.key")).unwrap();
    has_everything(
        Service::restore(database.open(), master, Arc::new(then), &sample("backup-1"), dir.path()).unwrap(),
    )
    .await;
}

#[tokio::test]
async fn a_rotated_domain_and_identity_open_whole() {
    let (dir, sample) = (tempfile::tempdir().unwrap(), |name| sample("../rotated").join(name));
    fs::copy(sample("deploy-7.db"), dir.path().join("db")).unwrap();
    let (store, master) =
        (Sqlite::open(&dir.path().join("db")).unwrap(), MasterKey::read(&sample("master.key")).unwrap());
    let service = Service::open(Arc::new(store), master, Arc::new(then)).unwrap();
    let state = service.authority_state().unwrap();
    assert_eq!((state.has_root_key, state.behind), (false, Some(Vec::new())));
    service.rotate_intermediates(Some(&sample("root.key"))).unwrap();

    let [before, after] = ["before", "after"].map(|name| Identity::load(&sample(name)).unwrap());
    after.own_image(Image::of(&before).manifest, "app".into()).unwrap();
    let address = serve(service).await;
    let grants = async |owner: &Identity| Deploy::connect(&address, &owner.credential).await?.grants().await;
    refused(grants(&before).await, tcx_pki::Code::RetiredKey, "has been replaced");
    assert_eq!(grants(&after).await.unwrap().len(), 0);
}

#[tokio::test]
async fn a_credential_and_an_export_open_whole() {
    let (dir, sample) = (tempfile::tempdir().unwrap(), |name| sample("../vendor").join(name));
    fs::copy(sample("deploy-8.db"), dir.path().join("db")).unwrap();
    let (store, master) =
        (Sqlite::open(&dir.path().join("db")).unwrap(), MasterKey::read(&sample("master.key")).unwrap());
    let address = serve(Service::open(Arc::new(store), master, Arc::new(then)).unwrap()).await;
    let ci: Login = fs::read_to_string(sample("credential")).unwrap().parse().unwrap();
    ci.log_reader().unwrap();

    let stored = Export::parse(&fs::read(sample("expect.json")).unwrap()).unwrap();
    let deploy = Deploy::connect(&address, &ci.credential).await.unwrap();
    let anew = deploy.export(&[stored.grants[0].id.to_string()]).await.unwrap();
    for Export { grants, references, .. } in [stored, anew] {
        let (network, copy) = (&grants[0].terms.network, &grants[0].images[0].copies[0]);
        assert!(network.verifiable && network.deny_owner.len() == 4 && !references.values.is_empty());
        assert!(copy.source.is_some() && copy.directories.contains_key("/www"));
    }
}
