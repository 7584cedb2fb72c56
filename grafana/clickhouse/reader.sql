-- Grafana runs whatever SQL a viewer sends, so its user may only read. Its client sets max_execution_time.
CREATE USER grafana IDENTIFIED BY 'choose a password'
SETTINGS readonly = 1, max_execution_time CHANGEABLE_IN_READONLY;
GRANT SELECT ON laggard.* TO grafana;
