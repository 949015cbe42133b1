//! `wingbeat models`.

use anyhow::Result;
use indicatif::HumanBytes;

use crate::model::{HubSettings, cached_models};

pub fn run() -> Result<()> {
    let settings = HubSettings::from_environment()?;
    let models = cached_models(&settings);
    if models.is_empty() {
        println!("{} holds no model; `wingbeat pull` fetches one", settings.cache.display());
        return Ok(());
    }
    let mut rows = vec![["MODEL", "SIZE", "REVISIONS", "FOLDER"].map(String::from)];
    rows.extend(models.into_iter().map(|model| {
        let (size, folder) = (HumanBytes(model.bytes), model.folder.display());
        [model.id.clone(), size.to_string(), model.revisions.join(","), folder.to_string()]
    }));
    let [names, sizes, revisions] =
        [0, 1, 2].map(|at| rows.iter().map(|row| row[at].len()).fold(0, usize::max));
    for [name, size, revision, folder] in &rows {
        println!("{name:names$}  {size:>sizes$}  {revision:revisions$}  {folder}");
    }
    Ok(())
}
