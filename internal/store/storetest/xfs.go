package storetest

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
)

// XFS mounts an empty XFS, which can share blocks between files, until the test ends. It skips the test
// where no image can be made and mounted: that takes xfsprogs, root and a loop device.
func XFS(t *testing.T) string {
	t.Helper()
	const leastSize = 300 << 20 // that mkfs.xfs takes
	image, mount := filepath.Join(t.TempDir(), "xfs.img"), t.TempDir()
	must.OK(t, os.WriteFile(image, nil, 0o666))
	must.OK(t, os.Truncate(image, leastSize))
	for _, cmd := range []*exec.Cmd{exec.Command("mkfs.xfs", "-m", "reflink=1", image), exec.Command("mount", "-o", "loop", image, mount)} {
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Skipf("no XFS can be mounted: %s: %v %s", cmd, err, output)
		}
	}
	t.Cleanup(func() {
		if output, err := exec.Command("umount", "--lazy", mount).CombinedOutput(); err != nil {
			t.Errorf("unmounting %s: %v %s", mount, err, output)
		}
	})
	return mount
}
