//! Where manifests come from: whatever kubectl's `-f`, `-R` and `-k` can name.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use gatefold_net::{proxy::Proxies, tls};
use reqwest::{Client, Proxy, Url};

const MAX_MIB: usize = 16;
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

pub struct Source {
    pub name: String,
    pub bytes: Vec<u8>,
}

impl Source {
    fn new(name: String, bytes: Result<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.context(name.clone())?;
        ensure!(bytes.len() <= MAX_MIB << 20, "{name}: the file is over the limit of {MAX_MIB} MiB");
        Ok(Self { name, bytes })
    }
}

/// `path` is a file, a directory, a pattern, a URL or `-`, or several of them with commas between.
pub fn read(path: &Path, recursive: bool) -> Result<Vec<Source>> {
    let text = path.to_string_lossy();
    let paths: Vec<PathBuf> = if text == "-" {
        return Ok(vec![Source::new("<stdin>".to_owned(), read_bounded(io::stdin()))?]);
    } else if path.is_dir() {
        files_in(path, recursive).context(text.into_owned())?
    } else if path.exists() {
        return Ok(vec![read_file(path)?]);
    } else if text.contains(',') {
        // The rest of the query would be taken for a file, and an error would quote it.
        let splits_query = text.split_once("://").and_then(|(_, url)| url.split_once('?')).is_some_and(|(_, query)| {
            query.split(',').skip(1).any(|part| !part.contains("://") && !Path::new(part).exists())
        });
        ensure!(!splits_query, "a comma separates files, so write one within a URL as %2C");
        text.split(',').map(PathBuf::from).collect()
    } else if text.starts_with("http://") || text.starts_with("https://") {
        return Ok(vec![download(&text)?]);
    } else {
        // In Go's patterns, `^` negates a class and `**` is no more than `*`.
        let pattern = text.replace("[^", "[!").replace("**", "*");
        match Vec::from_iter(glob::glob(&pattern).into_iter().flatten().flatten().filter(|found| found.exists())) {
            matches if matches.is_empty() => return Ok(vec![read_file(path)?]),
            matches => matches,
        }
    };
    let sources = paths.iter().map(|path| read(path, recursive)).collect::<Result<Vec<_>>>()?;
    Ok(sources.into_iter().flatten().collect())
}

/// Has kubectl build it, since kubectl has kustomize inside.
pub fn kustomize(directory: &Path) -> Result<Source> {
    let mut command = Command::new("kubectl");
    let output = command.args(["kustomize", "--"]).arg(directory).stderr(Stdio::inherit()).output();
    let output = output.context("--kustomize runs kubectl, which cannot be started")?;
    ensure!(output.status.success(), "kubectl kustomize failed with {}", output.status);
    Source::new("<kustomize>".to_owned(), Ok(output.stdout))
}

fn read_file(path: &Path) -> Result<Source> {
    Source::new(path.display().to_string(), File::open(path).map_err(Into::into).and_then(read_bounded))
}

fn read_bounded(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take((MAX_MIB << 20) as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The manifests in a directory, by name. Links to directories are not followed.
fn files_in(directory: &Path, recursive: bool) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        let is_manifest = !path.is_dir() && path.extension().is_some_and(|own| EXTENSIONS.iter().any(|it| own == *it));
        if is_manifest || (recursive && entry.file_type()?.is_dir()) {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

fn download(text: &str) -> Result<Source> {
    let url = Url::parse(text).context("a manifest's URL is not valid")?;
    // A login or a query may be secret.
    let name = format!("{}{}", url.origin().ascii_serialization(), url.path());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Source::new(name, runtime.block_on(get(url)))
}

async fn get(url: Url) -> Result<Vec<u8>> {
    let cause = |error: reqwest::Error| anyhow!("{}", anyhow!(error.without_url()).root_cause());
    let proxies = Proxies::from_environment_as_go();
    let proxy_of = move |url: &Url| {
        proxies.for_url(url.scheme(), url.host_str()?, url.port_or_known_default()?).map(str::to_owned)
    };
    let mut roots = rustls::RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() };
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let client = Client::builder()
        .tls_backend_preconfigured(tls::client_config(roots, Vec::new())?)
        .proxy(Proxy::custom(proxy_of))
        .connect_timeout(SILENCE_LIMIT)
        .read_timeout(SILENCE_LIMIT);
    let mut response = client.build()?.get(url).send().await.map_err(cause)?;
    ensure!(response.status().is_success(), "the server answers {}", response.status());
    let mut bytes = Vec::new();
    while bytes.len() <= MAX_MIB << 20
        && let Some(chunk) = response.chunk().await.map_err(cause)?
    {
        bytes.extend(chunk);
    }
    Ok(bytes)
}
