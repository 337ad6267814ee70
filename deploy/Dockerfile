# From the repository's root: docker build -f deploy/Dockerfile -t stream-svc:0.1.0 .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY README.md constraints.txt pyproject.toml ./
COPY stream_svc stream_svc
RUN python -m venv /opt/stream-svc && /opt/stream-svc/bin/pip install --no-cache-dir -c constraints.txt .

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/stream-svc /opt/stream-svc
# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin stream-svc \
    && install -d -o 10001 -g 10001 /var/lib/stream-svc /data
ENV PATH=/opt/stream-svc/bin:$PATH
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 9847 9848
ENTRYPOINT ["stream-svc"]
CMD ["demo", "--listen", ":9847"]
