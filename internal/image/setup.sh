# Turns a minimal Debian into the base template. It runs as root inside that
# system. $install lists the packages that are still to be installed.
set -eu
umask 022
export DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
cd /

rm -f /etc/apt/apt.conf.d/docker-* /etc/dpkg/dpkg.cfg.d/docker*
cat >/etc/apt/apt.conf.d/50torpor <<'END'
APT::Install-Recommends "false";
Acquire::Languages "none";
Acquire::GzipIndexes "true";
END
cat >/etc/dpkg/dpkg.cfg.d/50torpor <<'END'
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*/LC_MESSAGES/*.mo
path-exclude=/usr/share/man/*
END
printf '#!/bin/sh\n# Installing a package does not start its service.\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

if [ -n "$install" ]; then
	apt-get -o Acquire::Retries=3 --error-on=any update
	apt-get -o Acquire::Retries=3 -o Dpkg::Use-Pty=false -o Dpkg::Options::=--force-unsafe-io \
		--yes --with-new-pkgs upgrade $install </dev/null
fi

# Root works in the user's home. ssh finds its keys through passwd, not $HOME,
# and git distrusts a repository that another account owns.
useradd --uid 1000 --user-group --create-home --shell /bin/bash user
chmod 755 /home/user
sed -i '/^root:/s|:/root:|:/home/user:|' /etc/passwd
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
git config --system safe.directory '*'

# pip would warn at each run that root does not own its cache.
cat >/etc/pip.conf <<'END'
[global]
break-system-packages = true
root-user-action = ignore
no-cache-dir = true
END
# pip will not upgrade a package that has no RECORD, as Debian's have none.
# With an empty one it leaves Debian's files alone and installs in /usr/local.
for info in /usr/lib/python3/dist-packages/*.dist-info; do
	[ ! -d "$info" ] || touch "$info/RECORD"
done

# Trust only Debian's authorities, whatever the build added.
rm -rf /usr/local/share/ca-certificates/* /etc/ssl/certs/*
update-ca-certificates --fresh

find /usr/share/doc -type f ! -name copyright -delete
find /usr/share/doc -xtype l -delete
find /usr/share/doc -mindepth 1 -type d -empty -delete
find /usr/share/locale -name '*.mo' -delete
rm -rf /usr/share/info/* /usr/share/man/*
# Some packages, such as Java's, fail to install without these.
for section in 1 2 3 4 5 6 7 8; do
	mkdir -p "/usr/share/man/man$section"
done

ldconfig
apt-get clean
rm -rf /var/lib/apt/lists/* /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/tmp/*
rm -f /etc/machine-id /var/lib/dbus/machine-id /var/cache/ldconfig/aux-cache
find /var/log -type f -delete
