# The tag v1.2.3 publishes ghcr.io/OWNER/REPO:v1.2.3, :v1.2.3-cu129, and :v1.2.3-vllmX.Y with the newest vLLM.
# There is no "latest": an endpoint that followed it would change vLLM, and with that its memory needs, unasked.
name: publish

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/full.yml

  image:
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        variant: [default, cu129, next]
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the package's version
        run: grep -qF "\"${GITHUB_REF_NAME#v}\"" src/vllm_worker/__init__.py
      - name: Make room for the base image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      - name: Build and push
        env:
          VARIANT: ${{ matrix.variant }}
        run: |
          next=$(jq --raw-output .vllm src/vllm_worker/config/image_next.json)
          case "$VARIANT" in
            default) suffix=""; arguments=() ;;
            cu129) suffix=-cu129; arguments=(--build-arg CUDA_SUFFIX=-cu129) ;;
            next) suffix="-vllm${next%.*}"; arguments=(--build-arg "VLLM_VERSION=v$next") ;;
          esac
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME}${suffix}"
          # Here no limit of RunPod's applies, so there is time for every kernel.
          docker build "${arguments[@]}" --build-arg KERNEL_BUILD_SECONDS=3600 --tag "$image" .
          docker push "$image"
