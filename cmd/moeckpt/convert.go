package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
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
	flagSet{cmd}.heading("Target")
	cmd.Flags().StringVar(&o.To, "to", "", "the target `LAYOUT`")
	flagSet{cmd}.complete("to", layoutNames(), cobra.ShellCompDirectiveDefault)
	return conversionCommand(t, cmd, &o, moeckpt.Convert)
}

func reshardCommand(t *terminal) *cobra.Command {
	return conversionCommand(t, &cobra.Command{
		Use:   "reshard SRC DST",
		Short: "Write a checkpoint in its own layout on another grid",
		Long: `Write a checkpoint in its own layout on another grid. Sizes and dialect that are not named stay as
they are, where that is valid. The optimizer's state, the step and the schedule are carried too,
unless --weights-only is given.`,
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
	flags.training(o)
	flags.edits(&o.Edits)
	flags.quantising(&o.Edits)
	flags.heading("Verification")
	cmd.Flags().BoolVar(&o.Verify, "verify", false, "compare the output with the source before publishing it")
	flags.device(&o.Device)
	flags.run(&o.RunOptions)
	cmd.Flags().BoolVar(&o.Dialect.Reflink, "reflink", false, "megatron-dist, bridge: share the source's disk blocks where the file system can")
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
