package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/moeckpt/moeckpt/layouts/rules"
)

func rulesCommand(t *terminal) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rules [NAME]",
		Short: "List the built-in rule files, or print one as a starting point",
		Example: `  moeckpt rules
  moeckpt rules mamba-tp`,
		Args:      operands(0, 1),
		ValidArgs: rules.Builtins(),
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				_, err := fmt.Fprintln(t.out, strings.Join(rules.Builtins(), "\n"))
				return err
			}
			layout, err := rules.Load(args[0])
			if err != nil {
				return err
			}
			_, err = t.out.Write(layout.Text())
			return err
		},
	}
	flagSet{cmd}.noSource()
	return cmd
}
