//! The table of manifests. `translate` passes on objects without pods, so it must print what kubectl reads.

use anyhow::{Result, ensure};
use serde_json::{Deserializer, Value, json};

use super::laptop::Laptop;
use crate::{Testbed, process, responder};

const HEAD: &str = "apiVersion: example.test/v1\nkind: Thing\nmetadata: {name: a, annotations: {a: b}}\n";
const ALIAS: &str = "kind: FpgaAlias\nmetadata: {name: a}\nspec: {resource: amd.com/u30}";

pub fn like_kubectl_it_reads_manifests(bed: &Testbed) -> Result<()> {
    let laptop = Laptop::new(bed)?;
    laptop.write("kube/config", laptop.kubeconfig(None, None).to_string())?;
    laptop.write("mappings/alias.yaml", ALIAS)?;
    let named = |name: &str| json!({"apiVersion": "example.test/v1", "kind": "Thing", "metadata": {"name": name, "annotations": {"a": "b"}}});
    let yaml = |body: &str| format!("{HEAD}{body}\n").into_bytes();
    let texts = [
        yaml("repeated: 1\nrepeated: 2"),
        yaml("booleans: [y, N, yes, On, off, tRue, 'yes', ~, Null]"),
        yaml("numbers: [0644, 0o17, 0x1F, -0x1, 0b11, 1_000, 1e3, 2.0, +1, .5, 089, 12e4567, 1:30, 2001-01-01]"),
        yaml("keys: {1: a, on: b, 'off': c, 0x10: d, 010: e, '<<': f}"),
        yaml("a: &a {p: 1, q: 2}\nb: {<<: *a, p: 3}\nc: {p: 3, <<: *a}\nd: {<<: [{q: 4}, *a]}"),
        yaml(&format!("a: &a yes\naliases: [{}]", "*a,".repeat(300))),
        yaml("é: [é, -]\ndashes: [-,a, {b: -}, '[a, -]']\nscript: |\n  tr [a,-]"),
        yaml("tags: [!!str 1, !!int '2', !!binary aGk=, !own a]"),
        yaml("tab:\ta\nflow: [\n1]\nblock: |+\n  a\n\nfolded: >-\n  a\n  b"),
        [HEAD.as_bytes(), b"latin: caf\xe9 # \xe9\n"].concat(),
        format!("\u{feff}---\n# nothing\n--- # a comment\n{HEAD}...\n---\n{HEAD}---\n")
            .replace('\n', "\r\n")
            .into_bytes(),
        format!("\u{feff}{HEAD}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("{}{}\n{:#}", named("a"), named("b"), named("c")).into_bytes(),
        named("a")
            .to_string()
            .replacen('{', "{\n\t\"s\":\"\\/\\ud83d\\ude00\",\"e\":1E2,\"d\":1,\"d\":2,", 1)
            .into_bytes(),
    ];
    let mut lines = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        lines.push(format!("-f {}", laptop.write(&format!("text-{index}"), text)?));
    }

    for file in ["tree/b.yml", "tree/a.json", "tree/c.txt", "tree/b/d.yaml", "tree/e.yaml"] {
        laptop.write(file, named(&file.replace('/', "-")).to_string())?;
    }
    laptop.write("tree/empty.yaml", "# nothing\n")?;
    laptop.write("overlay/thing.yaml", HEAD)?;
    laptop.write("overlay/kustomization.yaml", "resources: [thing.yaml]\nnamePrefix: prod-")?;
    let web = responder::start("text/plain", |_| Ok(HEAD.into()))?;
    let sources = [
        "-f tree/[^bc].*",
        "-f tree/**.yml",
        "--filename=tree/b --filename= --kustomize=",
        "-f tree",
        "-Rf tree",
        "-f tree/e.yaml -f tree/c.txt,tree/b",
        "-f tree/[ae].*",
        "-k overlay",
        "-f -",
    ];
    lines.extend(sources.map(str::to_owned).into_iter().chain([format!("-f http://{web}/a.yaml --context other")]));

    let objects = |program: &str, words: &str, line: &str| {
        let mut command = laptop.command(program)?;
        let printed = process::output(command.args(words.split(' ')).args(line.split(' ')), HEAD)?;
        let values = Deserializer::from_str(&printed).into_iter().collect::<Result<Vec<Value>, _>>()?;
        anyhow::Ok(Value::from_iter(
            values.into_iter().flat_map(|value| value["items"].as_array().cloned().unwrap_or(vec![value])),
        ))
    };
    let mut faults = Vec::new();
    for line in lines {
        // Removing an annotation that is not there changes nothing.
        let theirs = objects("kubectl", "annotate --local absent- -ojson", &line);
        let ours = objects("kubectl-fpga", "translate --mappings mappings -ojson", &line);
        if !matches!((&theirs, &ours), (Ok(theirs), Ok(ours)) if theirs == ours) {
            let [theirs, ours] =
                [theirs, ours].map(|read| read.map_or_else(|error| error.to_string(), |it| it.to_string()));
            faults.push(format!("{line}: kubectl reads {theirs}, and the plugin {ours}"));
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
