package main

import (
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// heading starts a section of --help. It takes the flags that are declared from here on.
func (f flagSet) heading(title string) {
	declared := 0
	f.cmd.Flags().VisitAll(func(*pflag.Flag) { declared++ })
	if f.cmd.Annotations == nil {
		f.cmd.Annotations = map[string]string{}
	}
	f.cmd.Annotations[headingKey(declared)] = title
}

func headingKey(firstFlag int) string { return "heading " + strconv.Itoa(firstFlag) }

// groupFlags makes a command's help list its flags in the order of their declaration, under their headings.
func groupFlags(cmd *cobra.Command) {
	cmd.Flags().SortFlags = false
	cobra.AddTemplateFunc("flagSections", flagSections)
	cmd.SetUsageTemplate(strings.Replace(cmd.UsageTemplate(), "Flags:\n{{.LocalFlags.FlagUsages ", "{{flagSections . ", 1))
}

func flagSections(cmd *cobra.Command) string {
	var titles []string
	sections, title, number := map[string]*pflag.FlagSet{}, "Flags", 0
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if heading, starts := cmd.Annotations[headingKey(number)]; starts {
			title = heading
		}
		if number++; sections[title] == nil {
			sections[title], titles = &pflag.FlagSet{}, append(titles, title)
		}
		sections[title].AddFlag(flag)
	})
	var text []string
	for _, title := range titles {
		text = append(text, title+":\n"+sections[title].FlagUsages())
	}
	return strings.Join(text, "\n")
}
