# From the repository's root: docker build -f agent/Dockerfile -t laggard-agent .
FROM python:3.11-slim AS build
WORKDIR /src
COPY LICENSE README.md pyproject.toml requirements.lock ./
COPY src src
ENV PIP_CONSTRAINT=/src/requirements.lock
RUN python3 -m venv --without-pip /opt/laggard \
    && python3 -m pip --python /opt/laggard/bin/python install --no-cache-dir '.[agent]'

FROM python:3.11-slim
COPY --from=build /opt/laggard /opt/laggard
COPY agent/sidecar.sh /opt/laggard/sidecar.sh
RUN install -d -o 10001 -g 0 -m 775 /var/lib/laggard /laggard
ENV PATH=/opt/laggard/bin:$PATH LAGGARD_DATA=/var/lib/laggard LAGGARD_SOCKET=/laggard/agent.sock
# The socket admits its group, and every user that vLLM's image supports is in group 0.
USER 10001:0
ENTRYPOINT ["laggard"]
CMD ["agent"]
