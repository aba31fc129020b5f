//! The OCI hooks that run on the host while a container is created.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::spec::Hook;

const DEFAULT_TIMEOUT_SECONDS: u64 = 120;

/// Runs each in turn, with the container's OCI `state` on its standard input.
pub async fn run(hooks: &[Hook], state: &Value) -> Result<()> {
    for hook in hooks {
        let limit = Duration::from_secs(hook.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS));
        let outcome = tokio::time::timeout(limit, run_one(hook, state)).await;
        outcome
            .context("it took too long")
            .flatten()
            .with_context(|| format!("the hook {} failed", hook.path.display()))?;
    }
    Ok(())
}

async fn run_one(hook: &Hook, state: &Value) -> Result<()> {
    let mut command = Command::new(&hook.path);
    if let Some((name, arguments)) = hook.args.split_first() {
        command.arg0(name).args(arguments);
    }
    command.env_clear().envs(hook.env.iter().filter_map(|variable| variable.split_once('=')));
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A hook need not read its state.
        let _ = stdin.write_all(state.to_string().as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    ensure!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    async fn failure(script: &str) -> String {
        let hook =
            json!({ "path": "/bin/sh", "args": ["name", "-c", script], "env": ["A=b=c"], "timeout": 2 });
        format!(
            "{:#}",
            run(&[serde_json::from_value(hook).unwrap()], &json!({ "pid": 7 })).await.unwrap_err()
        )
    }

    #[tokio::test]
    async fn a_hook_gets_its_state_and_its_failure_is_quoted() {
        assert!(failure("echo $0 $A $(cat) >&2; exit 3").await.ends_with(r#"3: name b=c {"pid":7}"#));
        assert!(failure("exec sleep 60").await.contains("took too long"));
    }
}
