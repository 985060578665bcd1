package main

import (
	"fmt"
	"io"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version is set by the release build.
var version string

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); version == "" && ok {
		return info.Main.Version
	}
	return version
}

func versionCommand(t *terminal) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  moeckpt version",
		Args:    operands(0, 0),
		RunE: func(*cobra.Command, []string) error {
			return t.result(map[string]string{"version": buildVersion()}, func(w io.Writer) error {
				_, err := fmt.Fprintln(w, "moeckpt version", buildVersion())
				return err
			})
		},
	}
	flagSet{cmd}.output(t)
	return cmd
}
