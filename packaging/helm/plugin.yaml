# `helm --post-renderer tcx`, for Helm 4. Further options follow `--post-renderer-args`.
apiVersion: v1
type: postrenderer/v1
name: tcx
version: 1.0.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: sh
      args: ["${HELM_PLUGIN_DIR}/render"]
