package main

import (
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/model"
)

func convertCommand(t *terminal) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "convert SRC DST --to LAYOUT",
		Short: "Write a checkpoint in another layout or on another grid",
		Long: `Write a checkpoint in another layout or on another grid. The source's layout, family and grid are
detected. DST appears only when it is whole, and verified if asked.

Layouts:
  hf             Hugging Face safetensors, as the family is published
  hf-fused       experts stacked as gate_up_proj [E, 2I, H] and down_proj [E, H, I]
  megatron       Megatron-LM --ckpt-format torch
  megatron-dist  Megatron-LM --ckpt-format torch_dist, which loads on any grid
  mindspeed      MindSpeed-LLM's dialect of megatron, which has zero experts
  nanotron       llamoe and Qwen2-MoE
  FILE.yaml      your own sharding rules; mamba-tp and popxl-2d are built in`,
		Example: `  moeckpt convert tiny tiny-megatron --to megatron --tp 2 --pp 2 --ep 4 --etp 1 --verify
  moeckpt convert tiny-megatron tiny-fp8 --to hf --dtype fp8
  moeckpt convert tiny tiny-dist --to megatron-dist --dry-run`,
	}
	var o moeckpt.ConvertOptions
	cmd.Flags().StringVar(&o.To, "to", "", "the target `LAYOUT`")
	flagSet{cmd}.complete("to", layoutNames(), cobra.ShellCompDirectiveDefault)
	return conversionCommand(t, cmd, &o, moeckpt.Convert)
}

func reshardCommand(t *terminal) *cobra.Command {
	return conversionCommand(t, &cobra.Command{
		Use:   "reshard SRC DST",
		Short: "Write a checkpoint in its own layout on another grid",
		Long: `Write a checkpoint in its own layout on another grid. Sizes and dialect that are not named stay as
they are, where that is valid. Optimizer state is not converted, so a source that has it needs --weights-only.`,
		Example: `  moeckpt reshard tiny-megatron tiny-ep2 --tp 1 --ep 2 --verify`,
	}, &moeckpt.ConvertOptions{}, moeckpt.Reshard)
}

func conversionCommand(t *terminal, cmd *cobra.Command, o *moeckpt.ConvertOptions,
	convert func(context.Context, string, string, moeckpt.ConvertOptions) (*moeckpt.Summary, error),
) *cobra.Command {
	flags := flagSet{cmd}
	flags.source(&o.OpenOptions)
	flags.grid(&o.Grid)
	flags.dialect(&o.Dialect)
	flags.edits(&o.Edits)
	cmd.Flags().BoolVar(&o.Verify, "verify", false, "compare the output with the source before publishing it")
	flags.device(&o.Device)
	flags.run(&o.RunOptions)
	flags.output(t)
	cmd.Args = operands(2, 2)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		o.Progress, o.Warn = t.report, t.warn
		t.writing.Store(!o.DryRun)
		summary, err := convert(cmd.Context(), args[0], args[1], *o)
		return t.summary(summary, err)
	}
	return cmd
}

func synthCommand(t *terminal) *cobra.Command {
	var o moeckpt.SynthOptions
	cmd := &cobra.Command{
		Use:   "synth DST --like MODEL|CONFIG.json",
		Short: "Write a random Hugging Face checkpoint with a real model's shapes",
		Long:  "Write a random Hugging Face checkpoint with a real model's shapes.\n\nModels: " + strings.Join(model.PresetNames(), " "),
		Example: `  moeckpt synth tiny --like tiny
  moeckpt synth kimi --like kimi-k2 --layers 2 --sparse`,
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
	flags.maxShardSize(&o.MaxShardSize)
	flags.run(&o.RunOptions)
	flags.output(t)
	return cmd
}

// summary shows the outcome of a command that writes. One that failed its verification has both.
func (t *terminal) summary(s *moeckpt.Summary, err error) error {
	if s == nil {
		return err
	}
	return errors.Join(err, t.result(s, func(w io.Writer) error {
		if t.quiet && err == nil && !s.DryRun {
			return nil
		}
		return writeSummary(w, s)
	}))
}
