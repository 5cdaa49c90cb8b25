"""A real Kubernetes control plane on loopback. No kubelet runs: tests play its part."""

import json
import secrets
import subprocess

from tests.deploy.support import program
from tests.launch.processes import wait_for
from tests.ports import free_port

CONTROLLERS = (
    "job,statefulset,serviceaccount,garbagecollector,endpointslice,"
    "nodelifecycle,taint-eviction-controller,podgc"
)


class ControlPlane:
    def __init__(self, folder):
        self._folder = folder
        self._kubeconfig = folder / "kubeconfig"
        self._processes = {}

    def start(self):
        folder, token = self._folder, secrets.token_hex()
        clients, peers, api = free_port(), free_port(), free_port()
        etcd = f"http://127.0.0.1:{clients}"
        key = folder / "accounts.key"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self._write_kubeconfig(api, token)
        self._spawn(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{peers}",
            f"--initial-advertise-peer-urls=http://127.0.0.1:{peers}",
            f"--initial-cluster=default=http://127.0.0.1:{peers}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={api}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.0.0.0/24",
        )
        wait_for(self._ready, "the API server")
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self._kubeconfig}",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--kube-api-qps=200",
            "--secure-port=0",
            f"--flex-volume-plugin-dir={folder}/plugins",
        )

    def _write_kubeconfig(self, port, token):
        cluster = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": f"{self._folder}/apiserver.crt",  # the server writes it
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.write_text(json.dumps(config))

    def _spawn(self, name, *arguments):
        command = [program(name), *arguments]
        with (self._folder / f"{name}.log").open("w") as log:
            self._processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def _ready(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-3000:]
        if not (self._folder / "apiserver.crt").exists():
            return False
        return self.kubectl("get", "--raw=/readyz", check=False).returncode == 0

    def stop(self):
        for process in self._processes.values():
            process.kill()
            process.wait()

    def kubectl(self, *arguments, text=None, check=True):
        own = [f"--kubeconfig={self._kubeconfig}", f"--cache-dir={self._folder}/cache"]
        command = [program("kubectl"), *own, *arguments]
        result = subprocess.run(command, input=text or "", capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result


class Namespace:
    """A namespace that refuses any pod below the given Pod Security level."""

    def __init__(self, plane, name, level="restricted"):
        self._plane, self.name = plane, name
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        metadata = {"name": name, "labels": labels}
        self.apply(json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}))
        wait_for(lambda: self.get("serviceaccounts")["items"], "the default service account")

    def kubectl(self, *arguments, **options):
        return self._plane.kubectl(f"--namespace={self.name}", *arguments, **options)

    def apply(self, text, *options):
        self.kubectl("apply", "--warnings-as-errors", "--filename=-", *options, text=text)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json").stdout)

    def live_pods(self, job):
        """The pods that have not ended, by completion index."""
        pods = self.get("pods", f"--selector=batch.kubernetes.io/job-name={job}")["items"]
        return {
            int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]): pod
            for pod in pods
            if pod["status"]["phase"] in ("Pending", "Running")
        }

    def wait_for_pods(self, job, count):
        def all_there():
            return len(pods := self.live_pods(job)) == count and pods

        return wait_for(all_there, f"{count} pods of {job}")

    def wait_for_end(self, job):
        """The Job's last condition: Complete or Failed."""

        def ended():
            conditions = self.get("job", job)["status"].get("conditions", [])
            return next((c for c in conditions if c["type"] in ("Complete", "Failed")), None)

        return wait_for(ended, f"the end of {job}")

    def _post(self, pod, subresource, body):
        name = pod["metadata"]["name"]
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/{subresource}"
        text = json.dumps({"metadata": {"name": name}, **body})
        self._plane.kubectl("create", f"--raw={path}", "--filename=-", text=text)

    def set_status(self, pods, status):
        names = [pod["metadata"]["name"] for pod in pods]
        patch = f"--patch={json.dumps({'status': status})}"
        self.kubectl("patch", "pod", *names, "--subresource=status", patch)

    def run_on(self, pod, node):
        target = {"name": node}
        self._post(pod, "binding", {"apiVersion": "v1", "kind": "Binding", "target": target})
        self.set_status([pod], {"phase": "Running"})

    def evict(self, pod):
        """Puts the pod on a node, then evicts it as `kubectl drain` would."""
        self.run_on(pod, "a")
        self._post(pod, "eviction", {"apiVersion": "policy/v1", "kind": "Eviction"})

    def exit(self, code, *pods):
        container = {key: pods[0]["spec"]["containers"][0][key] for key in ("name", "image")}
        # The controller's back-off counts from this time, so it has already passed.
        ended = {"exitCode": code, "finishedAt": "2020-01-01T00:00:00Z"}
        container["state"] = {"terminated": ended}
        phase = "Failed" if code else "Succeeded"
        self.set_status(pods, {"phase": phase, "containerStatuses": [container]})
