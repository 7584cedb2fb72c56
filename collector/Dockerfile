# From the repository's root: docker build -f collector/Dockerfile -t laggard-collector .
FROM python:3.11-slim AS build
WORKDIR /src
COPY LICENSE README.md pyproject.toml requirements.lock ./
COPY src src
ENV PIP_CONSTRAINT=/src/requirements.lock
RUN python3 -m venv --without-pip /opt/laggard \
    && python3 -m pip --python /opt/laggard/bin/python install --no-cache-dir '.[collector]'
# The embedded store is two thirds of the install, and a collector on a server never loads it.
ARG EMBEDDED=false
RUN [ "$EMBEDDED" = true ] || python3 -m pip --python /opt/laggard/bin/python uninstall --yes chdb chdb-core pandas

FROM python:3.11-slim
COPY --from=build /opt/laggard /opt/laggard
RUN install -d -o 10001 -g 0 -m 775 /var/lib/laggard
ENV PATH=/opt/laggard/bin:$PATH LAGGARD_DATA=/var/lib/laggard LAGGARD_HOST=0.0.0.0
USER 10001:0
EXPOSE 4317 4318
ENTRYPOINT ["laggard"]
CMD ["collector"]
