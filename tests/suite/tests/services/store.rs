//! What a store promises, whichever database it is.

use std::{panic::AssertUnwindSafe, thread};

use tcx_deploy::store::{Event, Store, Tables};
use tcx_pki::{Result, Time, refusal};

use crate::world::Database;

fn append(tables: &dyn Tables, detail: impl ToString) -> Result<()> {
    tables.append(&Event {
        time: Time(1),
        kind: "test".into(),
        actor: "é?1".into(),
        detail: detail.to_string(),
    })
}

fn details(store: &dyn Store) -> Vec<String> {
    let mut events = Vec::new();
    store.transaction(&mut |tables| tables.events(0, 1000).map(|found| events = found)).unwrap();
    events.into_iter().map(|(_, event)| event.detail).collect()
}

#[tokio::test]
async fn transactions_of_several_replicas_take_turns() {
    let database = Database::new().await;
    database.open();
    let count = || {
        let store = database.open();
        // Without a turn, two would read the same number.
        (0..25).for_each(|_| store.transaction(&mut |tables| append(tables, tables.last_event()?)).unwrap());
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(count))));
    assert_eq!(details(&*database.open()), (0..100).map(|number| number.to_string()).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_refusal_or_a_panic_leaves_no_trace() {
    let database = Database::new().await;
    let store = database.open();
    store.transaction(&mut |tables| append(tables, "refused").and(Err(refusal!(NoGrant, "no")))).unwrap_err();
    let panicking = || store.transaction(&mut |tables| panic!("{:?}", append(tables, "panicked")));
    std::panic::catch_unwind(AssertUnwindSafe(panicking)).unwrap_err();
    store.transaction(&mut |tables| append(tables, "kept")).unwrap();
    assert_eq!(details(&*store), ["kept"]);
}

#[tokio::test]
async fn a_transaction_that_passes_over_a_failure_is_kept_only_if_it_says_so() {
    let database = Database::new().await;
    let store = database.open();
    let outcome = store.transaction(&mut |tables| {
        append(tables, "first")?;
        tables.sql().query("SELECT nonsense", &[]).unwrap_err();
        Ok(())
    });
    assert_eq!(details(&*store).len(), usize::from(outcome.is_ok()));
}

#[tokio::test]
async fn a_snapshot_sees_one_moment_and_keeps_nobody_waiting() {
    let database = Database::new().await;
    let (reader, writer) = (database.open(), database.open());
    let outcome = reader.snapshot(&mut |tables| {
        assert_eq!(tables.last_event()?, 0);
        writer.transaction(&mut |tables| append(tables, "meanwhile"))?;
        assert_eq!(tables.last_event()?, 0);
        Ok(())
    });
    assert_eq!((outcome, details(&*reader)), (Ok(()), vec!["meanwhile".into()]));
}

#[tokio::test]
async fn a_connection_that_postgresql_has_ended_is_made_again() {
    let database = Database::new().await;
    let Some(client) = database.client().await else {
        return eprintln!("skipped: it needs TCX_TEST_POSTGRES");
    };
    let store = database.open();
    let sql = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
               WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()";
    assert!(!client.query(sql, &[]).await.unwrap().is_empty());
    store.transaction(&mut |tables| append(tables, "after")).unwrap();
    assert_eq!(details(&*store), ["after"]);
}
