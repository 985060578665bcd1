package moeckpt

import "strings"

// warnOfConfig names the settings that nothing here understands, and those of the given or kept config
// that the checkpoint overrules.
func (c *Checkpoint) warnOfConfig() {
	if c.baseConfig == nil {
		return
	}
	c.Warnings = append(c.Warnings, c.baseConfig.Warnings()...)
	if c.Model.Config == nil || c.Model.Config == c.baseConfig {
		return
	}
	if changes := c.Model.Config.Differences(c.baseConfig); len(changes) > 0 {
		c.warnf("the checkpoint overrules %s: %s", c.configPath, strings.Join(changes, "; "))
	}
}
