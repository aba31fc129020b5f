//! The tenant's files.

use std::collections::{BTreeMap, BTreeSet};

use tcx_layer::ImageConfig;
use tcx_policy::secrets::SecretName;

use crate::{
    Allow, Note, Place, Workload,
    allow::Allowed,
    field::Field,
    import::{Import, Imported},
    note::Notes,
    object::Object,
    pod::{self, Context},
    workload::Change,
    yaml::{self, Document},
};

pub struct Input {
    files: Vec<File>,
}

struct File {
    name: String,
    text: String,
    documents: Vec<Document>,
}

/// Workloads that can be granted, and the warnings about them.
pub struct Review {
    pub workloads: Vec<Workload>,
    pub warnings: Vec<Note>,
}

impl Input {
    /// From each file's name and contents.
    pub fn parse(files: &[(String, Vec<u8>)]) -> Result<Self, Vec<Note>> {
        let (mut parsed, mut refusals) = (Vec::new(), Vec::new());
        for (name, bytes) in files {
            let parse = |(above, text): (usize, String)| {
                Ok(File { name: name.clone(), documents: yaml::parse(&text, above)?, text })
            };
            let pieces = yaml::decode(bytes).map(yaml::pieces);
            match pieces.and_then(|pieces| pieces.into_iter().map(parse).collect::<Result<Vec<_>, _>>()) {
                Ok(pieces) => parsed.extend(pieces),
                Err((line, why)) => refusals.push(Place { file: name.clone(), line }.refusal(why)),
            }
        }
        if refusals.is_empty() { Ok(Self { files: parsed }) } else { Err(refusals) }
    }

    /// Whether it is a chart's values with nothing but `tcx.WORKLOAD.domain`, `.grant` and `.images`.
    pub fn has_only_ids(&self) -> bool {
        let notes = Notes::default();
        for (file, document) in self.documents() {
            let root = Field::root(&document.root, &file.name, 0, &notes);
            root.only("tcx");
            root.get("tcx").entries().iter().for_each(|(_, workload)| workload.only("domain grant images"));
        }
        notes.to_vec().is_empty()
    }

    /// Each `image:` of its workloads, as it is written.
    pub fn images(&self) -> BTreeSet<String> {
        let notes = Notes::default();
        let templates = self.objects(&notes).into_iter().filter_map(|object| object.template());
        let containers = templates.flat_map(|template| pod::containers(&template.get("spec")));
        containers.filter_map(|(container, _)| container.get("image").text().map(Into::into)).collect()
    }

    /// `images` has the configuration of each of [`Self::images`], or why it cannot be used. The error has
    /// every refusal, among the warnings.
    pub fn review(
        &self,
        allowed: &[Allow],
        images: &BTreeMap<String, Result<ImageConfig, String>>,
    ) -> Result<Review, Vec<Note>> {
        self.review_importing(allowed, images, None).map(|(review, _)| review)
    }

    /// With the names of the owner's `stored` secrets, the pods' Secrets are moved among those.
    pub fn review_importing(
        &self,
        allowed: &[Allow],
        images: &BTreeMap<String, Result<ImageConfig, String>>,
        stored: Option<&BTreeSet<SecretName>>,
    ) -> Result<(Review, Imported), Vec<Note>> {
        let import = stored.map(Import::new);
        let (notes, allowed) = (Notes::default(), Allowed::new(allowed));
        let objects = self.objects(&notes);
        let context = Context {
            objects: &objects,
            allowed: &allowed,
            images,
            import: import.as_ref(),
            is_checking: false,
        };
        let mut workloads = Vec::new();
        for object in &objects {
            match object.template() {
                Some(template) => workloads.push(pod::review(&context, object, &template)),
                None => object.warn_of_containers(),
            }
        }
        let imported = import.map(|import| import.finish(&objects)).unwrap_or_default();
        for file in &self.files {
            for (line, key) in file.documents.iter().flat_map(|document| &document.replaced) {
                let place = Place { file: file.name.clone(), line: *line };
                notes.add(place.warning(format!("a later `{key}` replaces this one; remove one")));
            }
        }
        let nothing = "the input has no Pod, Deployment, StatefulSet, DaemonSet, Job or CronJob; check the files' names, and each `kind`";
        for text in workloads.is_empty().then(|| nothing.into()).into_iter().chain(allowed.unused()) {
            notes.add(Note { place: None, is_refusal: true, text });
        }
        match notes.to_vec() {
            notes if notes.iter().any(|note| note.is_refusal) => Err(notes),
            warnings => Ok((Review { workloads, warnings }, imported)),
        }
    }

    /// All of the files as one, with the changes made, and a warning for each document whose layout is lost.
    pub fn rewrite(&self, changes: &[Change]) -> (String, Vec<Note>) {
        let (mut output, mut warnings, mut number) = (String::new(), Vec::new(), 0);
        for file in &self.files {
            let mut text = if file.documents.is_empty() { file.text.clone() } else { String::new() };
            for document in &file.documents {
                let mut wanted = document.root.clone();
                for change in changes.iter().filter(|change| change.document == number) {
                    wanted.set(&change.path, change.value.clone());
                }
                number += 1;
                if wanted != document.root && *wanted.value == yaml::Value::Null {
                    continue;
                }
                text += &yaml::rewrite(&file.text, document, &wanted).unwrap_or_else(|afresh| {
                    warnings.push(Place { file: file.name.clone(), line: wanted.line }.warning(
                        "this document cannot be edited in place, as when an alias shares what must change, so it is printed without its anchors and comments",
                    ));
                    afresh
                });
            }
            // Before the first too, or kubectl would take all of them for JSON if that one is.
            if self.files.len() > 1 && !text.starts_with("---\n") {
                output += "---\n";
            }
            output += &text;
        }
        (output, warnings)
    }

    /// A warning for each of `changes` that the input does not have already.
    pub fn lacking(&self, changes: &[Change]) -> Vec<Note> {
        let documents: Vec<_> = self.documents().collect();
        let lacking = changes.iter().filter_map(|change| {
            let (file, document) = documents.get(change.document)?;
            let mut wanted = document.root.clone();
            wanted.set(&change.path, change.value.clone());
            let place = Place { file: file.name.clone(), line: document.root.line };
            (wanted != document.root)
                .then(|| place.warning(format!("values cannot do this, so the chart itself must {change}")))
        });
        lacking.collect()
    }

    fn documents(&self) -> impl Iterator<Item = (&File, &Document)> {
        self.files.iter().flat_map(|file| file.documents.iter().map(move |document| (file, document)))
    }

    pub(crate) fn objects<'a>(&'a self, notes: &'a Notes) -> Vec<Object<'a>> {
        let roots = self
            .documents()
            .enumerate()
            .map(|(number, (file, document))| Field::root(&document.root, &file.name, number, notes));
        roots.flat_map(|root| Object::all_in(root, None)).collect()
    }
}
