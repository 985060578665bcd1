package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/units"
)

func checkCommand(t *terminal) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "check DIR",
		Short:   "Compare an output of moeckpt with its recorded checksums",
		Long:    "Compare an output of moeckpt with the checksums in its moeckpt.json, to find a flipped bit or a\nmissing file after a copy.",
		Example: `  moeckpt check tiny-megatron`,
		Args:    operands(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			checked, err := moeckpt.Check(cmd.Context(), args[0], t.report)
			if err != nil {
				return err
			}
			err = t.result(checked, func(w io.Writer) error {
				rows := newTable(w)
				for _, p := range checked.Problems {
					rows.row("damaged", p.Path+": "+p.Problem)
				}
				if len(checked.Unlisted) > 0 {
					rows.row("added since", some(checked.Unlisted))
				}
				if len(checked.Problems) == 0 {
					rows.row("intact", fmt.Sprintf("%s, %s", display.Count(checked.Files, "file"), units.Bytes(checked.Bytes)))
				}
				return rows.Flush()
			})
			if err == nil && len(checked.Problems) > 0 {
				return errDifferent
			}
			return err
		},
	}
	flagSet{cmd}.noSource()
	flagSet{cmd}.output(t)
	return cmd
}
