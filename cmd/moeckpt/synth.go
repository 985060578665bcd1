package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/model"
)

func synthCommand(t *terminal) *cobra.Command {
	var o moeckpt.SynthOptions
	cmd := &cobra.Command{
		Use:   "synth DST --like MODEL|CONFIG.json",
		Short: "Write a random checkpoint with a real model's shapes",
		Long:  "Write a random checkpoint with a real model's shapes.\n\nModels: " + strings.Join(model.PresetNames(), " "),
		Example: `  moeckpt synth tiny --like tiny
  moeckpt synth kimi --like kimi-k2 --layers 2 --sparse
  moeckpt synth run --like tiny --with-optimizer --ep 2`,
		Args: operands(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			o.Progress = t.report
			t.writing.Store(!o.DryRun)
			return t.summary(moeckpt.Synth(cmd.Context(), args[0], o))
		},
	}
	flags := flagSet{cmd}
	cmd.Flags().StringVar(&o.Like, "like", "", "a `MODEL` from the list above, or a config.json")
	flags.complete("like", model.PresetNames(), cobra.ShellCompDirectiveDefault)
	flags.positive(&o.Layers, "layers", "keep only the first N layers")
	cmd.Flags().Uint64Var(&o.Seed, "seed", 0, "the seed of the weights")
	cmd.Flags().BoolVar(&o.Sparse, "sparse", false, "write headers over holes, for planning at full size on a small disk")
	cmd.Flags().StringVar(&o.To, "to", "", "the `LAYOUT` (default: hf, or megatron-dist with --with-optimizer)")
	flags.complete("to", layoutNames(), cobra.ShellCompDirectiveDefault)
	flags.noSource()
	flags.grid(&o.Grid)
	flags.dialect(&o.Dialect)
	flags.heading("Training state")
	cmd.Flags().BoolVar(&o.WithOptimizer, "with-optimizer", false, "add random master weights and moments")
	flags.optimizerDialect(&o.Dialect)
	flags.run(&o.RunOptions)
	flags.output(t)
	return cmd
}
