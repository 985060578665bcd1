// Command wheel packs a built moeckpt into a Python wheel, so that pip can install it. The release runs it
// for each binary, from the module's root:
//
//	go run ./internal/wheel BINARY OS ARCH VERSION DIRECTORY
//
// The wheel has no Python in it. Installers put what lies in its scripts directory on the PATH.
package main

import (
	"archive/zip"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/moeckpt/moeckpt/internal/store"
)

// platforms gives the tags of each build. The Linux ones need glibc, through which they load the GPU's
// driver, and the least macOS is that of the Go release.
var platforms = map[string][]string{
	"linux/amd64":  {"manylinux_2_17_x86_64", "manylinux2014_x86_64"},
	"linux/arm64":  {"manylinux_2_17_aarch64", "manylinux2014_aarch64"},
	"darwin/arm64": {"macosx_12_0_arm64"},
}

const maxFile = 1 << 30

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "wheel:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 5 {
		return errors.New("want BINARY OS ARCH VERSION DIRECTORY")
	}
	tags := platforms[args[1]+"/"+args[2]]
	if tags == nil {
		return fmt.Errorf("no platform tag is known for %s/%s", args[1], args[2])
	}
	version, errVersion := pythonVersion(args[3])
	binary, errBinary := store.ReadFile(args[0], maxFile)
	readme, errReadme := store.ReadFile("README.md", maxFile)
	license, errLicense := store.ReadFile("LICENSE", maxFile)
	if err := errors.Join(errVersion, errBinary, errReadme, errLicense); err != nil {
		return err
	}
	stem := "moeckpt-" + version
	wheel := "Wheel-Version: 1.0\nGenerator: moeckpt\nRoot-Is-Purelib: false\n"
	for _, tag := range tags {
		wheel += "Tag: py3-none-" + tag + "\n"
	}
	metadata := "Metadata-Version: 2.4\nName: moeckpt\nVersion: " + version + "\n" +
		"Summary: Convert, reshard and verify Mixture-of-Experts checkpoints\n" +
		"License-Expression: Apache-2.0\nLicense-File: LICENSE\nDescription-Content-Type: text/markdown\n\n"
	return store.WriteFile(store.Join(args[4], stem+"-py3-none-"+strings.Join(tags, ".")+".whl"), func(w io.Writer) error {
		return pack(w, stem+".dist-info/RECORD", []member{
			{stem + ".data/scripts/moeckpt", 0o755, binary},
			{stem + ".dist-info/METADATA", 0o644, append([]byte(metadata), readme...)},
			{stem + ".dist-info/WHEEL", 0o644, []byte(wheel)},
			{stem + ".dist-info/licenses/LICENSE", 0o644, license},
		})
	})
}

var semanticVersion = regexp.MustCompile(`^v?(\d+\.\d+\.\d+)(?:-(?:(a|b|rc)(?:lpha|eta)?\.?(\d+)|SNAPSHOT-([0-9a-z]+)))?$`)

// pythonVersion spells a release, a pre-release or a snapshot as PEP 440 does.
func pythonVersion(version string) (string, error) {
	switch parts := semanticVersion.FindStringSubmatch(version); {
	case parts == nil:
		return "", fmt.Errorf("the version %q is not of the form 1.2.3, 1.2.3-rc.1 or 1.2.3-SNAPSHOT-COMMIT", version)
	case parts[4] != "":
		return parts[1] + "+g" + parts[4], nil
	default:
		return parts[1] + parts[2] + parts[3], nil
	}
}

type member struct {
	name string
	mode fs.FileMode
	data []byte
}

// pack writes the members, and last the record of their hashes.
func pack(w io.Writer, recordName string, members []member) error {
	var record []byte
	for _, m := range members {
		sum := sha256.Sum256(m.data)
		record = fmt.Appendf(record, "%s,sha256=%s,%d\n", m.name, base64.RawURLEncoding.EncodeToString(sum[:]), len(m.data))
	}
	archive := zip.NewWriter(w)
	for _, m := range append(members, member{recordName, 0o644, fmt.Appendf(record, "%s,,\n", recordName)}) {
		// A fixed time makes the wheel reproducible.
		header := &zip.FileHeader{Name: m.name, Method: zip.Deflate, Modified: time.Date(1980, 1, 1, 0, 0, 0, 0, time.UTC)}
		header.SetMode(m.mode)
		file, err := archive.CreateHeader(header)
		if err == nil {
			_, err = file.Write(m.data)
		}
		if err != nil {
			return err
		}
	}
	return archive.Close()
}
