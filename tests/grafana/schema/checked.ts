// Grafana's types, as they apply to JSON: an enum stands for its values, and a panel's type picks its options.
import type * as schema from '@grafana/schema';
import type * as bargauge from '@grafana/schema/dist/esm/raw/composable/bargauge/panelcfg/x/BarGaugePanelCfg_types.gen';
import type * as stat from '@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen';
import type * as table from '@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen';
import type * as timeseries from '@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen';

type Json<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;

// Grafana gives an option that is left out its default.
type Panel<Type, Options, Custom = never> = Omit<schema.Panel, 'type' | 'options' | 'fieldConfig'> & {
  type: Type;
  options: Partial<Options>;
  fieldConfig: Omit<schema.FieldConfigSource, 'defaults'> & {
    defaults: Omit<schema.FieldConfig, 'custom'> & { custom?: Custom };
  };
};

// The schema leaves a query and its options to each data source.
type Annotation = Omit<schema.AnnotationQuery, 'target'> & {
  target: object;
  useValueForTime?: boolean;
  textFormat?: string;
};

export type Dashboard = Json<
  Omit<schema.Dashboard, 'panels' | 'annotations'> & {
    annotations: { list: Annotation[] };
    panels: Array<
      | Panel<'bargauge', bargauge.Options>
      | Panel<'stat', stat.Options>
      | Panel<'table', table.Options>
      | Panel<'timeseries', timeseries.Options, timeseries.FieldConfig>
    >;
  }
>;
