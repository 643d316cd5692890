#!/bin/bash
# Usage: check.sh TOOLS_FOLDER
# Checks the units, the monitoring, the playbook and terraform/. It needs no network; run it under tests/isolate.sh.
set -euo pipefail
tools=$1 repository=$(realpath "$(dirname "$0")/..")
export PATH=$PATH:$tools/bin LC_ALL=C.UTF-8 CHECKPOINT_DISABLE=1
# On a copy, because the tools leave files behind.
cd "$(mktemp -d)"
export HOME=$PWD TF_CLI_CONFIG_FILE=$PWD/empty.tfrc
touch empty.tfrc
cp -r "$repository/deploy" .
mkdir terraform
cp -r "$repository"/terraform/{*.tf,tests} terraform

echo '== systemd'
# The program must exist, and a misspelt key is only a warning.
sed -i 's|/usr/bin/coppice|/bin/true|' deploy/systemd/*.service
if ! complaints=$(systemd-analyze verify deploy/systemd/*.service 2>&1) || [ -n "$complaints" ]; then
    echo "$complaints" && exit 1
fi
systemd-analyze security --offline=true --threshold=20 deploy/systemd/coppice-server.service | tail -n 1
systemd-analyze security --offline=true --threshold=65 deploy/systemd/coppice-node.service | tail -n 1

echo '== Prometheus'
# The dashboard's queries, as rules for promtool to parse.
python3 - << 'PYTHON' > dashboard.yml
import json
panels = json.load(open("deploy/monitoring/dashboard.json"))["panels"]
queries = [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel.get("targets", [])]
print(json.dumps({"groups": [{"name": "panels", "rules": [{"record": f"query{n}", "expr": it} for n, it in enumerate(queries)]}]}))
PYTHON
promtool check rules deploy/monitoring/alerts.yml dashboard.yml
promtool test rules deploy/monitoring/alerts.test.yml

echo '== Ansible'
ansible-playbook --inventory deploy/ansible/inventory.example.yml --syntax-check deploy/ansible/site.yml < /dev/null 2>&1 | cat

echo '== OpenTofu'
cd terraform
# The provider is packaged under Terraform's name for it, and OpenTofu looks under its own.
provider=$(tofu providers | grep -om1 '[^[]*/hashicorp/aws')
mkdir -p "../plugins/$provider"
cp -rs "$tools"/plugins/*/hashicorp/aws/* "../plugins/$provider"
tofu fmt -check -diff -recursive
tofu init -backend=false -input=false -plugin-dir=../plugins > /dev/null
tofu validate -no-color
tofu test -no-color
