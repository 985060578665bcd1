package main

import (
	"fmt"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/layouts"
)

func (f flagSet) training(o *moeckpt.ConvertOptions) {
	flags := f.cmd.Flags()
	f.heading("Training state")
	flags.BoolVar(&o.WithOptimizer, "with-optimizer", false, "carry the optimizer, the step and the schedule, as reshard does by itself")
	flags.BoolVar(&o.WeightsOnly, "weights-only", false, "let reshard leave them behind")
	flags.BoolVar(&o.MasterWeights, "master-weights", false, "take the weights from the optimizer's float32 copies")
	f.optimizerDialect(&o.Dialect)
}

func (f flagSet) optimizerDialect(d *layouts.Dialect) {
	f.choice("optimizer-form", "named (the default), buckets or plain in megatron-dist; distributed or plain in megatron", []string{"named", "buckets", "distributed", "plain"},
		func(s string) { d.OptimizerForm = s })
	f.positive(&d.Iteration, "iteration", "Megatron: write iter_N, and not release")
}

func describeTraining(s *moeckpt.TrainingState) string {
	what := "moments"
	if s.Masters > 0 {
		what = "master weights and moments"
	}
	var counters []string
	for _, c := range [][2]string{{"iteration", "iteration %s"}, {"step", "optimizer step %s"}, {"consumed_train_samples", "%s samples"}} {
		if value := s.Counters[c[0]]; value != "" {
			counters = append(counters, fmt.Sprintf(c[1], value))
		}
	}
	return fmt.Sprintf("%s of %s, %s; %s", what, display.Count(s.Parameters, "tensor"), units.Bytes(s.Bytes), joinSet(counters...))
}
