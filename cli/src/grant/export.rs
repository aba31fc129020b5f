//! `tcx grant export`, and the reading of its files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tcx_client::{
    Deploy,
    export::{Export, ExportedGrant},
};
use tcx_layer::Origin;
use tcx_pki::{Code, Digest, Refusal};

use crate::files;

pub async fn text(ids: &[String], deploy: &Deploy) -> Result<Vec<u8>> {
    let export = deploy.export(ids).await?;
    for ExportedGrant { id, images, terms } in &export.grants {
        if deploy.grant(&id.to_string()).await?.revoked {
            eprintln!(
                "tcx: warning: grant {} was revoked, and clients of this file will accept its VMs",
                id.short()
            );
        }
        for image in images.iter().filter(|image| image.copies.iter().all(|copy| copy.source.is_none())) {
            eprintln!("tcx: warning: the source of {} is not known; seal it and grant it again", image.name);
        }
        if terms.pod.is_none()
            && terms.containers.iter().any(|one| !one.env.is_empty() || !one.args.is_empty())
        {
            eprintln!(
                "tcx: warning: this shows the arguments and variables of grant {}; use secrets for any that are private",
                id.short()
            );
        }
    }
    Ok([serde_json::to_vec_pretty(&export)?, b"\n".into()].concat())
}

pub fn check_replaceable(path: &Path) -> Result<()> {
    let earlier = if path.is_file() { files::read(path)? } else { Vec::new() };
    ensure!(
        earlier.is_empty() || Export::parse(&earlier).is_ok(),
        "{} is no export, and would be lost; name a file of its own",
        path.display()
    );
    Ok(())
}

pub fn read(paths: &[PathBuf]) -> Result<Vec<Export>> {
    paths
        .iter()
        .map(|path| Export::parse(&files::read(path)?).with_context(|| path.display().to_string()))
        .collect()
}

/// For a later export. The grant stands without it, and an older Deploy Service keeps none.
pub async fn keep_origin(image: Digest, found: Result<(Option<Origin>, Option<String>)>, deploy: &Deploy) {
    let keep = async {
        let (origin, digest) = found?;
        anyhow::Ok(deploy.put_origin(image, digest.as_deref(), origin.as_ref()).await?)
    };
    if let Err(error) = keep.await
        && error.downcast_ref::<Refusal>().is_none_or(|refusal| refusal.code != Code::UnsupportedVersion)
    {
        eprintln!("tcx: warning: an export will lack the source of image {}: {error:#}", image.short());
    }
}
